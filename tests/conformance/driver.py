"""The client that the conformance suite tests: ferrule's public API, doing what each scenario expects of a user.

The suite starts every scenario at once, and importing the OAuth client 25 times over would take most of the run. So
this listens once, and `relay.sh` passes each scenario on to it.
"""

import json
import socketserver
import tempfile
import traceback
import urllib.request

import ferrule

CLIENT_METADATA_URL = "https://conformance-test.local/client-metadata.json"
ARGUMENTS = {"add_numbers": {"a": 5, "b": 3}}


def browse(url):
    """A person who consents at once."""
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30).close()


def oauth_block(scenario, context):
    block = {key: context[key] for key in ("client_id", "client_secret", "signing_algorithm") if key in context}
    if "private_key_pem" in context:
        block["private_key"] = context["private_key_pem"]
    if "client-credentials" in scenario:
        block["grant"] = "client_credentials"
    return block or {"client_metadata_url": CLIENT_METADATA_URL}


def planned_calls(session, context):
    if "toolCalls" in context:
        return [(call["name"], call["arguments"]) for call in context["toolCalls"]]
    tools = {tool.definition["name"]: tool for tool in session.tools}
    if "json_schema_echo" in tools:
        return [("json_schema_echo", {"schema": tools["json_schema_2020_12_tool"].input_schema})]
    return [(name, ARGUMENTS.get(name, {})) for name in tools]


def fill_in(question):
    fields = question.schema.get("properties", {})
    return {name: True for name, field in fields.items() if field.get("type") == "boolean" and "default" not in field}


def play(url, scenario, context, home):
    source = {"mcpServers": {"suite": {"url": url, "oauth": oauth_block(scenario, context)}}}
    options = {"home": home, "allow_private": ["localhost", "127.0.0.1"], "resolve": {"localhost": ["127.0.0.1"]}}
    with ferrule.connect_sync(source, login=browse, elicit=fill_in, **options) as session:
        yield from map(str, session.diagnostics)
        names = {tool.definition["name"]: tool.name for tool in session.tools}
        for name, arguments in planned_calls(session, context):
            try:
                result = session.call(names[name], arguments)
                yield f"{name}: {result.text} {result.schema_error}"
            except ferrule.FerruleError as error:
                yield f"{name}: {error!r}"
        if scenario == "http-standard-headers":
            for resource in session.list_resources("suite"):
                yield repr(session.read_resource("suite", resource["uri"]))
            for prompt in session.list_prompts("suite"):
                yield repr(session.get_prompt("suite", prompt["name"]))


class Scenario(socketserver.StreamRequestHandler):
    def handle(self):
        url, scenario, context = (self.rfile.readline().decode().strip() for _ in range(3))
        with tempfile.TemporaryDirectory() as home:
            try:
                for line in play(url, scenario, json.loads(context or "{}"), home):
                    self.wfile.write(f"{line}\n".encode())
            except Exception:
                self.wfile.write(traceback.format_exc().encode())


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.request_queue_size = 128
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Scenario) as server:
        print(server.server_address[1], flush=True)
        server.serve_forever()
