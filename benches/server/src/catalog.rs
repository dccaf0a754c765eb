//! The tool list: four tools that do something, then fillers with schemas of an ordinary size.

use std::fmt::Write;

pub const BUILT_IN: [&str; 4] = [
    r#"{"name":"echo","description":"Return the text unchanged.","inputSchema":{"type":"object","properties":{"text":{"type":"string","description":"Any text."}},"required":["text"]}}"#,
    r#"{"name":"reflect","description":"Return the arguments as structured content.","inputSchema":{"type":"object"}}"#,
    r#"{"name":"image","description":"Return a PNG padded to a given size.","inputSchema":{"type":"object","properties":{"bytes":{"type":"integer","minimum":0,"description":"The size before Base64."}}}}"#,
    r#"{"name":"count","description":"Return how many calls to the other tools have been served.","inputSchema":{"type":"object"}}"#,
];

pub const FILLER_PREFIX: &str = "search_";

/// The members of a JSON array of `count` tools. No two schemas are equal, so a client cannot share them.
pub fn list(count: usize) -> String {
    let mut tools = BUILT_IN[..count.min(BUILT_IN.len())].join(",");
    for n in BUILT_IN.len()..count {
        let _ = write!(
            tools,
            r#",{{"name":"{FILLER_PREFIX}{n}","description":"Search collection {n} for records that match a query, and return them with the best match first.","inputSchema":{{"type":"object","properties":{{"query":{{"type":"string","description":"Words to look for in collection {n}."}},"limit":{{"type":"integer","minimum":1,"maximum":100,"default":10,"description":"The most records to return."}},"order":{{"type":"string","enum":["relevance","newest","oldest"]}},"tags":{{"type":"array","items":{{"type":"string"}},"description":"Keep records that have all of these."}}}},"required":["query"]}},"annotations":{{"readOnlyHint":true}}}}"#
        );
    }
    tools
}
