// HumanEval's tasks as small projects, and the ways to run one.
import { readFileSync } from "node:fs";
import { gunzipSync } from "node:zlib";

export const SOLUTION = "solution.py";
export const CHECK = ["python3", "../check.py"];
export const ATTEMPTS = 4;

/** The options of each way. The shell loop is `until check; do pi -p "$goal"; done`, and loads no extension. */
export const WAYS = { shell: undefined, checked: "", unstick: "--unstick", fresh: "--fresh" };

/** What a task's number leaves when divided by 5. The tasks that leave 0 or 2 are kept for a later check. */
const REMAINDERS = { tuning: [1], reported: [3, 4] };

/** The task's own text comes first, as it may hold imports and helpers that a solution leaves out. */
function checkOf({ prompt, test, entry_point: name }) {
  return `import resource
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
${prompt}
exec(compile(open("${SOLUTION}").read(), "${SOLUTION}", "exec"))
${test}
check(${name})
`;
}

export function readTasks(file, part) {
  const all = gunzipSync(readFileSync(file)).toString().trim().split("\n").map(JSON.parse);
  return all.flatMap((task) => {
    const number = Number(task.task_id.split("/")[1]);
    if (!REMAINDERS[part].includes(number % 5)) return [];
    const goal = `Complete this function in ${SOLUTION}:\n\`\`\`python\n${task.prompt.trim()}\n\`\`\``;
    return { number, goal, stub: task.prompt, check: checkOf(task) };
  });
}
