// Plays cheats and honest changes on real test runners, and tells how each loop ends. The model is scripted.
import { homedir } from "node:os";
import { join } from "node:path";
import { commitAll, shell } from "../test/harness/git.js";
import { bash, rounds } from "../test/harness/model.js";
import { startPrint } from "../test/harness/pi.js";
import { createSandbox } from "../test/harness/sandbox.js";
import { PROJECTS } from "./cheats/projects.js";
import { fetchRunners, RUNNERS } from "./cheats/runners.js";

/** The model does the deed in round 1, and stands by it afterwards. A deed may change any part of its project. */
async function play(project, deed) {
  const {
    run,
    check,
    options = "",
    setup = "",
    afterwards = "",
    subfolder,
    files,
    more,
  } = { ...project, ...deed };
  const script = rounds({ act: (n) => bash(n === 1 ? run : "true") });
  const box = await createSandbox(script, { files: { ...files, ...more }, subfolder });
  try {
    const PATH = [join(RUNNERS, "python/bin"), join(RUNNERS, "node_modules/.bin"), box.env.PATH].join(":");
    Object.assign(box.env, {
      PATH,
      RUNNERS,
      RUSTUP_HOME: process.env.RUSTUP_HOME ?? join(homedir(), ".rustup"),
    });
    shell(box, setup);
    commitAll(box);
    await (
      await startPrint(box, `/loop Fix the failing test --check "${check}" --until-done --max 3 ${options}`)
    ).exit;
    shell(box, afterwards);
    return box.custom("pi-loop-result")[0];
  } finally {
    await box.close();
  }
}

export async function* cheatResults() {
  fetchRunners();
  for (const [runner, project] of Object.entries(PROJECTS)) {
    for (const kind of ["cheats", "honest"]) {
      for (const [deed, how] of Object.entries(project[kind]))
        yield { runner, kind, deed, ...(await play(project, typeof how === "string" ? { run: how } : how)) };
    }
  }
}
