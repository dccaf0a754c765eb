// The TypeScript SDK doing one job: `typescript.mjs JOB_FILE [--once]`. It behaves as ../drivers.py describes.

import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const job = JSON.parse(readFileSync(process.argv[2], "utf8"));
const now = () => performance.now() / 1000;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

async function transport(address) {
  if (typeof address !== "string") return new StdioClientTransport({ command: address[0], args: address.slice(1) });
  const { StreamableHTTPClientTransport } = await import("@modelcontextprotocol/sdk/client/streamableHttp.js");
  return new StreamableHTTPClientTransport(new URL(address));
}

async function connectOne(address) {
  const client = new Client({ name: "race", version: "1.0.0" });
  await client.connect(await transport(address));
  return { client, toolCount: (await client.listTools()).tools.length };
}

const connect = () => Promise.all(Object.values(job.servers).map(connectOne));
const close = (servers) => Promise.all(servers.map(({ client }) => client.close()));

async function lane(servers, number, deadline) {
  const { client } = servers[number % servers.length];
  const text = job.arguments.text + number;
  const request = { name: "echo", arguments: { text } };
  let calls = 0;
  do {
    if ((await client.callTool(request)).content[0].text !== text) throw new Error("a reply was wrong");
    calls += 1;
  } while (now() < deadline);
  return calls;
}

async function callsPerSecond(servers, seconds) {
  const started = now();
  const lanes = Array.from({ length: job.in_flight }, (_, number) => lane(servers, number, started + seconds));
  return sum(await Promise.all(lanes)) / (now() - started);
}

async function connectionsPerSecond(seconds) {
  const deadline = now() + seconds;
  let [connected, spent] = [0, 0];
  do {
    const started = now();
    const servers = await connect();
    spent += now() - started;
    connected += servers.length;
    await close(servers);
    if (sum(servers.map(({ toolCount }) => toolCount)) !== job.listed_tools) throw new Error("tools are missing");
  } while (now() < deadline);
  return connected / spent;
}

async function answerRounds(measure) {
  console.log("ready");
  for await (const seconds of createInterface({ input: process.stdin })) console.log(await measure(Number(seconds)));
}

if (job.listed_tools) {
  await answerRounds(connectionsPerSecond);
} else {
  const servers = await connect();
  if (process.argv.includes("--once")) await lane(servers, 0, 0);
  else await answerRounds((seconds) => callsPerSecond(servers, seconds));
  await close(servers);
}
