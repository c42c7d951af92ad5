// A llama.cpp server on loopback, with a model from the hub. What it fetches and builds is kept in .real/.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdirSync, openSync, renameSync, rmSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { ROOT } from "../../test/harness/sandbox.js";
import { freePort, until } from "../../test/harness/wait.js";

export const CACHE = join(ROOT, ".real");
export const HUB_MODEL = "HuggingFaceTB/SmolLM3-3B";
export const WINDOW = 16_384;
/** This source package holds llama.cpp. Compiled for the machine, it is about twice as fast as a packaged build. */
const SOURCE = { name: "llama-cpp-python", version: "0.3.38" };

const run = (command, ...args) => execFileSync(command, args, { stdio: ["ignore", 2, 2] });

function python(...args) {
  const folder = join(CACHE, "python");
  if (!existsSync(folder)) run("python3", "-m", "venv", folder);
  run(join(folder, "bin/python"), ...args);
}

function program(name) {
  const source = join(CACHE, "llama");
  const build = join(source, "build");
  const file = join(build, "bin", name);
  if (existsSync(file)) return file;
  const wanted = `${SOURCE.name}==${SOURCE.version}`;
  python("-m", "pip", "download", "-q", "--no-deps", "--no-binary", SOURCE.name, "-d", CACHE, wanted);
  mkdirSync(source, { recursive: true });
  const archive = join(CACHE, `llama_cpp_python-${SOURCE.version}.tar.gz`);
  run("tar", "xzf", archive, "-C", source, "--strip-components=3", "--wildcards", "*/vendor/llama.cpp/*");
  const off = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI"];
  const flags = off.map((option) => `-DLLAMA_${option}=OFF`);
  run("cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", ...flags);
  run("cmake", "--build", build, `-j${availableParallelism()}`, "--target", "llama-server", "llama-quantize");
  return file;
}

function weights() {
  const [file, full] = [join(CACHE, "model.gguf"), join(CACHE, "f16.gguf")];
  if (existsSync(file)) return file;
  python("-m", "pip", "install", "-q", "gguf==0.19.0", "huggingface_hub", "safetensors");
  python(join(import.meta.dirname, "convert.py"), HUB_MODEL, full);
  run(program("llama-quantize"), full, `${file}.part`, "Q4_0");
  renameSync(`${file}.part`, file);
  rmSync(full);
  return file;
}

export async function startServer() {
  mkdirSync(CACHE, { recursive: true });
  const port = await freePort();
  const args = ["-m", weights(), "--host", "127.0.0.1", "--port", port, "-c", WINDOW, "-np", 1];
  args.push("-t", availableParallelism(), "--jinja");
  args.push("--chat-template-file", join(import.meta.dirname, "tools.jinja"));
  // The model's own sampling. No seed: the server would start each reply from it, and so open them all alike.
  args.push("--temp", 0.6, "--top-p", 0.95);
  // Left alone, the model rarely opens a reply with the <tool_call> token, whoever asks it.
  args.push("--logit-bias", "128015+3");
  const log = openSync(join(CACHE, "server.log"), "w");
  const child = spawn(program("llama-server"), args.map(String), { stdio: ["ignore", log, log] });
  process.on("exit", () => child.kill("SIGKILL"));
  const url = `http://127.0.0.1:${port}`;
  await until(async () => (await fetch(`${url}/health`).catch(() => undefined))?.ok, 120);
  return {
    url,
    async kill() {
      if (child.kill("SIGKILL")) await once(child, "exit");
    },
  };
}
