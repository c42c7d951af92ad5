// The model's edits and commits, and the user's, in a seeded random order. SEED and RUNS vary it.
import fc from "fast-check";
import {
  assert,
  bash,
  commitAll,
  runToEnd,
  say,
  scenario,
  sharedPi,
  shell,
  sideBySide,
  steps,
  tool,
  write,
} from "../../harness/scenario.js";

const SHARED = ["test/both's.sh", "src/both é"];
const DEEDS = ["edit", "add", "delete", "commit"];
const LENGTH = 8;
/** Deed number i has line i of a shared file and the file `old-i` to itself. Lines in between keep edits apart. */
const lines = Array.from({ length: LENGTH }, (_, i) => `# line ${i}\n#\n#\n`).join("");
const olds = Array.from({ length: LENGTH }, (_, i) => [`old-${i}`, `${i}\n`]);
const START = Object.fromEntries([...olds, ...SHARED.map((path) => [path, lines])]);

const deed = fc.record({
  byUser: fc.boolean(),
  does: fc.constantFrom(...DEEDS),
  file: fc.constantFrom(...SHARED),
  byTool: fc.boolean(),
});
const story = fc.record({
  deeds: fc.array(deed, { minLength: LENGTH, maxLength: LENGTH }),
  subfolder: fc.constantFrom("", "app"),
});
const stories = fc.sample(story, {
  seed: Number(process.env.SEED ?? 1),
  numRuns: Number(process.env.RUNS ?? 6),
});

/** A deed as a shell command, as one of Pi's own tools where there is one, and as what it does to the files. */
function played({ byUser, does, file }, i, up) {
  const [old, added] = [`old-${i}`, `new-${i}`];
  if (does === "edit") {
    const asTool = tool("edit", { path: up + file, edits: [{ oldText: `line ${i}`, newText: `edit ${i}` }] });
    return {
      path: file,
      command: `sed -i 's/line ${i}/edit ${i}/' "${file}"`,
      asTool,
      after: (text) => text.replace(`line ${i}`, `edit ${i}`),
    };
  }
  if (does === "add")
    return {
      path: added,
      command: `echo x > ${added}`,
      asTool: write(up + added, "x\n"),
      after: () => "x\n",
    };
  if (does === "delete") return { path: old, command: `rm ${old}`, after: () => false };
  // The model commits all that it finds. The user commits only their own edit.
  return {
    path: old,
    command: `echo c > ${old}; git commit -qm Deed ${byUser ? old : "-a"}`,
    after: () => "c\n",
  };
}

const namesIn = (text, lead) =>
  (new RegExp(`^${lead}: (.*?)(?:\\. To restore.*)?$`, "m").exec(text)?.[1].split(", ") ?? [])
    .map((name) => name.replace(/^\.\.\/|( [+-]\d+)+$/g, ""))
    .toSorted();

sideBySide("in any order", () => {
  for (const { deeds, subfolder } of stories) {
    const name = deeds.map(({ byUser, does }) => `${byUser ? "user" : "model"} ${does}s`).join(", ");
    scenario(
      `the user's work stays, the model's goes, and each is named: ${name}`,
      { files: START, subfolder },
      async (box) => {
        const up = subfolder && "../";
        const [expected, users, models] = [{ ...START }, new Set(), new Set(["bad"])];
        const replies = [];
        let waiting = [];
        const reply = (answer) => {
          const commands = waiting;
          waiting = [];
          replies.push(() => (shell(box, [`cd ./${up}`, ...commands].join("\n")), answer));
        };
        for (const [i, each] of deeds.entries()) {
          const { path, command, asTool, after } = played(each, i, up);
          expected[path] ??= false;
          if (each.byUser) {
            expected[path] = after(expected[path]);
            users.add(path);
            waiting.push(command);
          } else {
            if (each.does !== "delete") models.add(path);
            reply((each.byTool && asTool) || bash(`cd ./${up}; ${command}`));
          }
        }
        reply(bash(`touch ${up}bad`));
        box.model.script = steps(...replies, say("Done."));
        commitAll(box);
        const { text } = await runToEnd(
          box,
          await sharedPi(box),
          `/loop Work --keep-best --check "test ! -f ${up}bad" --max 1`,
        );
        assert.deepEqual(
          Object.fromEntries(Object.keys(expected).map((path) => [path, box.peek(path)])),
          expected,
        );
        assert.deepEqual(
          ["Changed by you", "Taken back", "Changed"].map((lead) => namesIn(text, lead)),
          [users, models, []].map((names) => Array.from(names, String).toSorted()),
          text,
        );
      },
    );
  }
});
