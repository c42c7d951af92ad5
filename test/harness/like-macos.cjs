// Loaded into Pi, this makes Node's calls see the project as macOS does: names are found whatever their case,
// and a file is never born later than it was written. Git and the model's commands see the real file system.
const fs = require("node:fs");
const paths = require("node:path");

const { existsSync, readdirSync } = fs;

function actual(path) {
  if (existsSync(path) || !path.startsWith(`${process.cwd()}/`)) return path;
  const [folder, name] = [actual(paths.dirname(path)), paths.basename(path)];
  const names = existsSync(`${folder}/.`) ? readdirSync(folder) : [];
  return paths.join(folder, names.find((other) => other.toLowerCase() === name.toLowerCase()) ?? name);
}

for (const name of [
  "lstatSync",
  "readdirSync",
  "unlinkSync",
  "rmdirSync",
  "mkdirSync",
  "chmodSync",
  "writeFileSync",
  "renameSync",
  "accessSync",
]) {
  const real = fs[name];
  fs[name] = (path, ...rest) => {
    const result = real(Buffer.isBuffer(path) ? actual(path.toString()) : path, ...rest);
    if (result?.birthtimeMs) result.birthtimeMs = Math.min(result.birthtimeMs, result.mtimeMs);
    return result;
  };
}
require("node:module").syncBuiltinESMExports();
