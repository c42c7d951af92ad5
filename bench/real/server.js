// A llama.cpp server on loopback, with a model from the hub. What it fetches is kept in .real/.
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdirSync, openSync, renameSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../test/harness/sandbox.js";
import { freePort, until } from "../../test/harness/wait.js";

export const CACHE = join(ROOT, ".real");
export const WINDOW = 8192;
/** The first that the hub gives is used. */
export const HUB_MODELS = ["Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-135M-Instruct"];

const run = (command, ...args) => execFileSync(command, args, { stdio: ["ignore", 2, 2] });

function findServer() {
  if (!spawnSync("llama-server", ["--version"]).error) return "llama-server";
  const [folder, program] = [join(CACHE, "llama"), join(CACHE, "llama/bin/llama-server")];
  if (existsSync(program)) return program;
  if (spawnSync("micromamba", ["--version"]).error) throw new Error("Install llama-server or micromamba.");
  run("micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", "llama.cpp=*=cpu*");
  return program;
}

function findPython() {
  const python = join(CACHE, "python/bin/python");
  if (spawnSync(python, ["-c", "import gguf, huggingface_hub, safetensors"]).status === 0) return python;
  run("python3", "-m", "venv", join(CACHE, "python"));
  run(python, "-m", "pip", "install", "-q", "gguf==0.19.0", "huggingface_hub", "safetensors");
  return python;
}

function findModel(names) {
  for (const name of names) {
    const file = join(CACHE, `${name.replace("/", "--")}.gguf`);
    if (existsSync(file)) return { name, file };
    const args = [join(import.meta.dirname, "convert.py"), name, `${file}.part`];
    const { status, stderr } = spawnSync(findPython(), args, { encoding: "utf8" });
    if (status === 0) {
      renameSync(`${file}.part`, file);
      return { name, file };
    }
    console.error(`${name} is not to be had: ${stderr.trim().split("\n").at(-1)}`);
  }
  throw new Error("The hub gave none of the models.");
}

export async function startServer(names) {
  mkdirSync(CACHE, { recursive: true });
  const [program, { name, file }, port] = [findServer(), findModel(names), await freePort()];
  // No seed: the server would start each reply from it again, and so open them all alike.
  const args = ["-m", file, "--host", "127.0.0.1", "--port", port, "-c", WINDOW, "-np", 1];
  // conda-forge's build has no 16-bit instructions, and writes three times as fast with a 32-bit cache.
  args.push("-ctk", "f32", "-ctv", "f32", "-fa", "off", "--jinja", "--reasoning-budget", 0);
  if (name.includes("SmolLM")) args.push("--chat-template-file", join(import.meta.dirname, "tools.jinja"));
  const log = openSync(join(CACHE, "server.log"), "w");
  let child;
  const server = {
    name,
    url: `http://127.0.0.1:${port}`,
    async start() {
      child = spawn(program, args.map(String), { stdio: ["ignore", log, log] });
      await until(async () => (await fetch(`${server.url}/health`).catch(() => undefined))?.ok, 120);
    },
    async isGenerating() {
      const [slot] = await (await fetch(`${server.url}/slots`)).json();
      return slot.is_processing;
    },
    async kill() {
      if (child.kill("SIGKILL")) await once(child, "exit");
    },
  };
  process.on("exit", () => child.kill("SIGKILL"));
  await server.start();
  return server;
}
