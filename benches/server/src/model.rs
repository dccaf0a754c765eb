//! OpenAI's Chat Completions and Responses for a model with one habit: it sends the prompt to the offered `echo` tool,
//! and then answers with what the tool returned. So a right answer equals the prompt, and proves that the call was made.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

const BYTES_PER_TOKEN: usize = 4;

/// The members of both APIs.
#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    model: &'a RawValue,
    #[serde(alias = "input")]
    messages: Vec<Message<'a>>,
    tools: Option<Vec<Tool<'a>>>,
    stream: Option<bool>,
}

#[derive(Deserialize)]
struct Message<'a> {
    role: Option<&'a str>,
    #[serde(alias = "output")]
    content: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Tool<'a> {
    name: Option<&'a str>,
    function: Option<Box<Tool<'a>>>,
}

#[derive(Deserialize)]
struct TextPart {
    text: String,
}

/// A call's id, name and arguments, the last as a JSON string.
struct Call<'a>(usize, &'a str, Value);

/// The body of the reply to a request at `path`, or of the error.
pub fn complete(path: &str, body: &[u8]) -> Result<String, String> {
    let request: Request = serde_json::from_slice(body).map_err(invalid)?;
    if request.stream == Some(true) {
        return Err(invalid("this endpoint does not stream"));
    }
    let last = request.messages.last().ok_or_else(|| invalid("there are no messages"))?;
    let text = json_string(last.content.map_or("\"\"", RawValue::get)).map_err(invalid)?;
    let mut names = request.tools.iter().flatten().filter_map(|tool| tool.function.as_deref().unwrap_or(tool).name);
    let echo = names.find(|name| name.ends_with("echo")).filter(|_| last.role == Some("user"));
    let call = echo.map(|name| Call(request.messages.len(), name, json!(format!(r#"{{"text":{text}}}"#))));

    let (model, read, written) = (request.model, body.len() / BYTES_PER_TOKEN, text.len() / BYTES_PER_TOKEN);
    let total = read + written;
    Ok(if path.ends_with("/responses") {
        let item = response_item(call, &text);
        format!(
            r#"{{"id":"resp_bench","object":"response","created_at":0,"status":"completed","model":{model},"output":[{item}],"usage":{{"input_tokens":{read},"output_tokens":{written},"total_tokens":{total}}}}}"#
        )
    } else {
        let choice = chat_choice(call, &text);
        format!(
            r#"{{"id":"chatcmpl-bench","object":"chat.completion","created":0,"model":{model},"choices":[{choice}],"usage":{{"prompt_tokens":{read},"completion_tokens":{written},"total_tokens":{total}}}}}"#
        )
    })
}

fn chat_choice(call: Option<Call>, text: &str) -> String {
    let (message, finish_reason) = match call {
        Some(Call(id, name, arguments)) => {
            let function = format!(r#"{{"name":"{name}","arguments":{arguments}}}"#);
            let call = format!(r#"{{"id":"call_{id}","type":"function","function":{function}}}"#);
            (format!(r#""content":null,"tool_calls":[{call}]"#), "tool_calls")
        }
        None => (format!(r#""content":{text}"#), "stop"),
    };
    format!(r#"{{"index":0,"message":{{"role":"assistant",{message}}},"finish_reason":"{finish_reason}"}}"#)
}

fn response_item(call: Option<Call>, text: &str) -> String {
    match call {
        Some(Call(id, name, arguments)) => format!(
            r#"{{"id":"fc_{id}","type":"function_call","status":"completed","call_id":"call_{id}","name":"{name}","arguments":{arguments}}}"#
        ),
        None => format!(
            r#"{{"id":"msg_bench","type":"message","status":"completed","role":"assistant","content":[{{"type":"output_text","annotations":[],"text":{text}}}]}}"#
        ),
    }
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
