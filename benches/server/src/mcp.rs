//! The protocol, with no I/O. Each request is parsed in full; values that come back are copied, never decoded.

use std::{
    borrow::Cow,
    str::FromStr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::catalog;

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

#[derive(Deserialize)]
struct Request<'a, Arguments: Default> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    method: Cow<'a, str>,
    #[serde(borrow, default)]
    params: Params<'a, Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Params<'a, Arguments: Default> {
    name: &'a str,
    arguments: Arguments,
    protocol_version: &'a str,
    #[serde(borrow, rename = "_meta")]
    meta: Meta<'a>,
}

#[derive(Default, Deserialize)]
struct Meta<'a> {
    #[serde(rename = "io.modelcontextprotocol/protocolVersion")]
    version: Option<&'a str>,
}

#[derive(Default, Deserialize)]
struct KnownArguments<'a> {
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    #[serde(borrow)]
    bytes: Option<&'a RawValue>,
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
        let Ok(request) = serde_json::from_slice::<Request<KnownArguments>>(message) else {
            return refuse("null", PARSE_ERROR, true, out);
        };
        let Some(id) = request.id.map(RawValue::get) else { return Reply::Nothing };
        let version = request.params.meta.version;
        let modern = self.era == Era::Modern || (self.era == Era::Both && version.is_some());
        if modern && version != Some(MODERN_VERSION) {
            return refuse(id, UNSUPPORTED_VERSION, modern, out);
        }

        let start = out.len();
        let result_type = if modern { r#""resultType":"complete","# } else { "" };
        put(out, [r#"{"jsonrpc":"2.0","id":"#, id, r#","result":{"#, result_type]);
        match self.result_members(&request, message, modern, out) {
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

    fn result_members(
        &self,
        request: &Request<KnownArguments>,
        message: &[u8],
        modern: bool,
        out: &mut Vec<u8>,
    ) -> Result<Reply, Refusal> {
        const CAPABILITIES: &str = r#""capabilities":{"tools":{}},"#;
        match (&*request.method, modern) {
            ("tools/call", _) => return self.call(&request.params, message, out).map(|()| Reply::ToolResult),
            ("tools/list", _) => {
                put(out, [if modern { CACHE_HINTS } else { "" }, r#""tools":["#, &catalog::list(self.tools), "]"]);
            }
            ("server/discover", true) => {
                put(out, [CACHE_HINTS, CAPABILITIES, r#""supportedVersions":[""#, MODERN_VERSION, r#""],"#]);
                put(out, [r#""_meta":{"io.modelcontextprotocol/serverInfo":"#, SERVER_INFO, "}"]);
            }
            ("initialize", false) => {
                let asked = request.params.protocol_version;
                let version = if LEGACY_VERSIONS.contains(&asked) { asked } else { LEGACY_VERSIONS[0] };
                put(out, [CAPABILITIES, r#""protocolVersion":""#, version, r#"","serverInfo":"#, SERVER_INFO]);
            }
            ("ping", false) => {}
            _ => return Err(UNKNOWN_METHOD),
        }
        Ok(Reply::OtherResult)
    }

    fn call(&self, params: &Params<KnownArguments>, message: &[u8], out: &mut Vec<u8>) -> Result<(), Refusal> {
        match params.name {
            "echo" => {
                let text = params.arguments.text.map(RawValue::get).filter(|text| text.starts_with('"'));
                put_text(out, text.ok_or(BAD_ARGUMENTS)?);
            }
            "reflect" => {
                let request: Request<Option<&RawValue>> = serde_json::from_slice(message).or(Err(BAD_ARGUMENTS))?;
                put(
                    out,
                    [r#""content":[],"structuredContent":"#, request.params.arguments.map_or("{}", RawValue::get)],
                );
            }
            "image" => {
                let bytes = params.arguments.bytes.map_or("0", RawValue::get).parse::<usize>().ok();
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
