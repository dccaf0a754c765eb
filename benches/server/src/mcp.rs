//! The protocol, with no I/O. Each request is parsed in full; values that come back are copied, never decoded.

use std::{
    str::FromStr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{catalog, request::Request};

const MODERN_VERSION: &str = "2026-07-28";
const LEGACY_VERSIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];
const SERVER_INFO: &str = r#"{"name":"bench-server","version":"0.1.0"}"#;
const CACHE_HINTS: &str = r#""ttlMs":60000,"cacheScope":"public","#;

/// One transparent pixel and two spare bytes, so that more Base64 can follow.
const PIXEL: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJgggAA";
const MAX_IMAGE_BYTES: usize = 1 << 28;

#[derive(Clone, Copy, PartialEq)]
pub enum Era {
    Legacy,
    Modern,
    Both,
}

impl FromStr for Era {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "legacy" => Ok(Self::Legacy),
            "modern" => Ok(Self::Modern),
            "both" => Ok(Self::Both),
            _ => Err("expected legacy, modern or both"),
        }
    }
}

#[derive(Clone, Copy)]
struct Refusal(i32, &'static str);

const PARSE_ERROR: Refusal = Refusal(-32700, "Not a JSON-RPC request");
const UNKNOWN_METHOD: Refusal = Refusal(-32601, "Unknown method");
const UNKNOWN_TOOL: Refusal = Refusal(-32602, "Unknown tool");
const BAD_ARGUMENTS: Refusal = Refusal(-32602, "The arguments do not fit the schema");
const UNSUPPORTED_VERSION: Refusal = Refusal(-32022, "Unsupported protocol version");

/// What was written for a message.
#[derive(Clone, Copy, PartialEq)]
pub enum Reply {
    Nothing,
    ToolResult,
    OtherResult,
    Error { code: i32, modern: bool },
}

pub struct Server {
    era: Era,
    tools: usize,
    calls: AtomicU64,
}

impl Server {
    pub fn new(era: Era, tools: usize) -> Self {
        Self { era, tools, calls: AtomicU64::new(0) }
    }

    /// Appends the reply to `message`, if it takes one, to `out`.
    pub fn answer(&self, message: &[u8], out: &mut Vec<u8>) -> Reply {
        let Some(request) = Request::parse(message) else {
            return refuse("null", PARSE_ERROR, true, out);
        };
        let Some(id) = request.id else { return Reply::Nothing };
        let version = request.meta_version;
        let modern = self.era == Era::Modern || (self.era == Era::Both && version.is_some());
        if modern && version != Some(MODERN_VERSION) {
            return refuse(id, UNSUPPORTED_VERSION, modern, out);
        }

        let start = out.len();
        let result_type = if modern { r#""resultType":"complete","# } else { "" };
        put(out, [r#"{"jsonrpc":"2.0","id":"#, id, r#","result":{"#, result_type]);
        match self.result_members(&request, modern, out) {
            Ok(reply) => {
                put(out, ["}}"]);
                reply
            }
            Err(refusal) => {
                out.truncate(start);
                refuse(id, refusal, modern, out)
            }
        }
    }

    fn result_members(&self, request: &Request, modern: bool, out: &mut Vec<u8>) -> Result<Reply, Refusal> {
        const CAPABILITIES: &str = r#""capabilities":{"tools":{}},"#;
        match (request.method, modern) {
            ("tools/call", _) => return self.call(request, out).map(|()| Reply::ToolResult),
            ("tools/list", _) => {
                put(out, [if modern { CACHE_HINTS } else { "" }, r#""tools":["#, &catalog::list(self.tools), "]"]);
            }
            ("server/discover", true) => {
                put(out, [CACHE_HINTS, CAPABILITIES, r#""supportedVersions":[""#, MODERN_VERSION, r#""],"#]);
                put(out, [r#""_meta":{"io.modelcontextprotocol/serverInfo":"#, SERVER_INFO, "}"]);
            }
            ("initialize", false) => {
                let asked = request.protocol_version;
                let version = if LEGACY_VERSIONS.contains(&asked) { asked } else { LEGACY_VERSIONS[0] };
                put(out, [CAPABILITIES, r#""protocolVersion":""#, version, r#"","serverInfo":"#, SERVER_INFO]);
            }
            ("ping", false) => {}
            _ => return Err(UNKNOWN_METHOD),
        }
        Ok(Reply::OtherResult)
    }

    fn call(&self, request: &Request, out: &mut Vec<u8>) -> Result<(), Refusal> {
        match request.name {
            "echo" => {
                let text = request.text.filter(|text| text.starts_with('"'));
                put_text(out, text.ok_or(BAD_ARGUMENTS)?);
            }
            "reflect" => {
                put(out, [r#""content":[],"structuredContent":"#, request.arguments.unwrap_or("{}")]);
            }
            "image" => {
                let bytes = request.bytes.unwrap_or("0").parse::<usize>().ok();
                let bytes = bytes.filter(|&bytes| bytes <= MAX_IMAGE_BYTES).ok_or(BAD_ARGUMENTS)?;
                let padding = "q+/7".repeat((bytes / 3).saturating_sub(PIXEL.len() / 4));
                put(out, [r#""content":[{"type":"image","mimeType":"image/png","data":""#, PIXEL, &padding, r#""}]"#]);
            }
            "count" => {
                put_text(out, &format!("\"{}\"", self.calls.load(Relaxed)));
                return Ok(());
            }
            name if name.starts_with(catalog::FILLER_PREFIX) => put_text(out, r#""No records match.""#),
            _ => return Err(UNKNOWN_TOOL),
        }
        self.calls.fetch_add(1, Relaxed);
        Ok(())
    }
}

fn refuse(id: &str, Refusal(code, message): Refusal, modern: bool, out: &mut Vec<u8>) -> Reply {
    put(out, [r#"{"jsonrpc":"2.0","id":"#, id, r#","error":{"code":"#, &code.to_string()]);
    if code == UNSUPPORTED_VERSION.0 {
        put(out, [r#","data":{"supported":[""#, MODERN_VERSION, r#""]}"#]);
    }
    put(out, [r#","message":""#, message, r#""}}"#]);
    Reply::Error { code, modern }
}

fn put_text(out: &mut Vec<u8>, json_string: &str) {
    put(out, [r#""content":[{"type":"text","text":"#, json_string, "}]"]);
}

fn put<const N: usize>(out: &mut Vec<u8>, parts: [&str; N]) {
    for part in parts {
        out.extend_from_slice(part.as_bytes());
    }
}
