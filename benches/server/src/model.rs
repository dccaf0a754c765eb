//! OpenAI Chat Completions for a model with one habit: it sends the prompt to the offered `echo` tool, and then
//! answers with what the tool returned. So a right answer equals the prompt, and proves that the call was made.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{json, value::RawValue};

const BYTES_PER_TOKEN: usize = 4;

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    model: &'a RawValue,
    messages: Vec<Message<'a>>,
    tools: Option<Vec<Tool<'a>>>,
    stream: Option<bool>,
}

#[derive(Deserialize)]
struct Message<'a> {
    role: &'a str,
    content: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Tool<'a> {
    #[serde(borrow)]
    function: Function<'a>,
}

#[derive(Deserialize)]
struct Function<'a> {
    name: &'a str,
}

#[derive(Deserialize)]
struct TextPart {
    text: String,
}

/// The body of the completion, or of the error.
pub fn complete(body: &[u8]) -> Result<String, String> {
    let request: Request = serde_json::from_slice(body).map_err(invalid)?;
    if request.stream == Some(true) {
        return Err(invalid("this endpoint does not stream"));
    }
    let last = request.messages.last().ok_or_else(|| invalid("there are no messages"))?;
    let text = json_string(last.content.map_or("\"\"", RawValue::get)).map_err(invalid)?;
    let echo = request.tools.iter().flatten().map(|tool| tool.function.name).find(|name| name.ends_with("echo"));

    let (message, finish_reason) = match echo {
        Some(name) if last.role != "tool" => {
            let (turn, arguments) = (request.messages.len(), json!(format!(r#"{{"text":{text}}}"#)));
            let function = format!(r#"{{"name":"{name}","arguments":{arguments}}}"#);
            let call = format!(r#"{{"id":"call_{turn}","type":"function","function":{function}}}"#);
            (format!(r#""content":null,"tool_calls":[{call}]"#), "tool_calls")
        }
        _ => (format!(r#""content":{text}"#), "stop"),
    };
    let (read, written) = (body.len() / BYTES_PER_TOKEN, message.len() / BYTES_PER_TOKEN);
    let (model, total) = (request.model, read + written);
    Ok(format!(
        r#"{{"id":"chatcmpl-bench","object":"chat.completion","created":0,"model":{model},"choices":[{{"index":0,"message":{{"role":"assistant",{message}}},"finish_reason":"{finish_reason}"}}],"usage":{{"prompt_tokens":{read},"completion_tokens":{written},"total_tokens":{total}}}}}"#
    ))
}

/// Content is either a string or a list of text parts.
fn json_string(content: &str) -> serde_json::Result<Cow<'_, str>> {
    if content.starts_with('"') {
        return Ok(content.into());
    }
    let parts: Vec<TextPart> = serde_json::from_str(content)?;
    Ok(json!(parts.into_iter().map(|part| part.text).collect::<String>()).to_string().into())
}

fn invalid(reason: impl ToString) -> String {
    json!({"error": {"type": "invalid_request_error", "message": reason.to_string()}}).to_string()
}
