// An HTTP/2 server that retires each connection after 100 streams, as nginx does after 1,000, and refuses a few more.
const http2 = require("node:http2");
const pem = require("node:fs").readFileSync(process.argv[2]);
const server = http2.createSecureServer({ key: pem, cert: pem });
let count = 0;

const results = {
  "server/discover": () => ({ supportedVersions: ["2026-07-28"], capabilities: { tools: {} } }),
  "tools/list": () => ({ tools: [{ name: "count", inputSchema: { type: "object" } }] }),
  "tools/call": () => ({ content: [{ type: "text", text: String(count++) }] }),
};

server.on("stream", (stream) => {
  const last = 199;
  stream.on("error", () => {});
  if (stream.id > last) return;
  if (stream.id === last) stream.session.goaway(http2.constants.NGHTTP2_NO_ERROR, last);
  if (stream.id === 99) return stream.close(http2.constants.NGHTTP2_REFUSED_STREAM);
  let body = "";
  stream.on("data", (chunk) => (body += chunk));
  stream.on("end", () => {
    const { id, method } = JSON.parse(body);
    stream.respond({ ":status": 200, "content-type": "application/json" });
    stream.end(JSON.stringify({ jsonrpc: "2.0", id, result: results[method]() }));
  });
});
server.listen(0, "127.0.0.1", () => console.log(`port ${server.address().port}`));
