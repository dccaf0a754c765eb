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

function cpuSeconds() {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1e6;
}

// What the timed parts of a round add up to.
class Tally {
  count = 0;
  wall = 0;
  cpu = 0;

  async time(work) {
    const [cpuBefore, started] = [cpuSeconds(), now()];
    const outcome = await work();
    this.wall += now() - started;
    this.cpu += cpuSeconds() - cpuBefore;
    return outcome;
  }
}

async function timeCalls(servers, seconds) {
  const [tally, deadline] = [new Tally(), now() + seconds];
  const lanes = () => Array.from({ length: job.in_flight }, (_, number) => lane(servers, number, deadline));
  tally.count = sum(await tally.time(() => Promise.all(lanes())));
  return tally;
}

async function timeConnections(seconds) {
  const [tally, deadline] = [new Tally(), now() + seconds];
  do {
    const servers = await tally.time(connect);
    tally.count += servers.length;
    await close(servers);
    if (sum(servers.map(({ toolCount }) => toolCount)) !== job.listed_tools) throw new Error("tools are missing");
  } while (now() < deadline);
  return tally;
}

async function answerRounds(measure) {
  console.log("ready");
  for await (const seconds of createInterface({ input: process.stdin })) {
    const { count, wall, cpu } = await measure(Number(seconds));
    console.log(`${count} ${wall} ${cpu}`);
  }
}

if (job.listed_tools) {
  await answerRounds(timeConnections);
} else {
  const servers = await connect();
  if (process.argv.includes("--once")) await lane(servers, 0, 0);
  else await answerRounds((seconds) => timeCalls(servers, seconds));
  await close(servers);
}
