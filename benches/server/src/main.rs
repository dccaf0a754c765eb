//! An MCP server and a model endpoint that cost almost nothing, so that a benchmark measures the client.

mod catalog;
mod http;
mod mcp;
mod model;
mod pace;
mod request;
mod stdio;
mod tls;

use std::{error::Error, path::PathBuf, process::ExitCode, time::Duration};

use crate::{http::Service, mcp::Server, pace::Pace};

const USAGE: &str = "\
Usage: bench-server [OPTIONS]

Serves MCP on stdio. With --http, --sse, --tls or --model it listens on 127.0.0.1 instead, and prints its URL.
Either way it ends when stdin does.

  --era legacy|modern|both  protocol eras to speak (both)
  --tools N                 tools to list: echo, reflect, image, count, then fillers (4)
  --delay-ms MS             hold each tool call or completion; calls wait side by side
  --stall-ms MS             answer no call during the last MS ...
  --stall-every-ms MS       ... of each period this long (5000)
  --http                    serve Streamable HTTP
  --sse                     the same, replying with event streams
  --tls CA_FILE             serve HTTPS, and write the certificate of a new test CA to CA_FILE
  --model                   serve OpenAI Chat Completions in place of MCP";

type Outcome<T> = Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    match run(pico_args::Arguments::from_env()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench-server: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(mut args: pico_args::Arguments) -> Outcome<()> {
    if args.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(());
    }
    let mut duration = |flag, default_ms| -> Outcome<Duration> {
        Ok(Duration::try_from_secs_f64(args.opt_value_from_str(flag)?.unwrap_or(default_ms) / 1000.0)?)
    };
    let pace =
        Pace::new(duration("--delay-ms", 0.0)?, duration("--stall-ms", 0.0)?, duration("--stall-every-ms", 5000.0)?)?;
    let era = args.opt_value_from_str("--era")?.unwrap_or(mcp::Era::Both);
    let server = Server::new(era, args.opt_value_from_str("--tools")?.unwrap_or(catalog::BUILT_IN.len()));
    let ca_file: Option<PathBuf> = args.opt_value_from_str("--tls")?;
    let (http, sse, model) = (args.contains("--http"), args.contains("--sse"), args.contains("--model"));
    if let Some(unknown) = args.finish().first() {
        return Err(format!("unknown option {unknown:?}\n\n{USAGE}").into());
    }

    if model {
        http::serve(Service::Model, pace, ca_file)
    } else if http || sse || ca_file.is_some() {
        http::serve(Service::Mcp { server, sse }, pace, ca_file)
    } else {
        Ok(stdio::serve(&server, &pace)?)
    }
}
