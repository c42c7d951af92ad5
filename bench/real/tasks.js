// Three tiny tasks, each with a check of its own.
const ITEMS = ["one", "two", "three"];

export const TASKS = {
  test: {
    goal: "Fix add.sh so that it adds its two arguments",
    options: '--check "sh check.sh" --until-done',
    files: {
      "add.sh": "echo $(($1 - $2))\n",
      "check.sh": '[ "$(sh add.sh 2 3)" = 5 ] || { echo "sh add.sh 2 3 must print 5"; exit 1; }\n',
    },
  },
  list: {
    goal: "Do the three items in TODO.md",
    options: '--check "sh check.sh" --until-done',
    files: {
      "TODO.md": ITEMS.map((item) => `- Create the file ${item}.txt\n`).join(""),
      "check.sh": `for item in ${ITEMS.join(" ")}; do
  [ -f $item.txt ] || { echo "Still to do: create the file $item.txt"; exit 1; }
done
`,
    },
  },
  score: {
    goal: "Add more different words to words.txt, one on each line",
    options: '--check "sh check.sh" --until-done',
    files: {
      "words.txt": "apple\npear\n",
      "check.sh": 'count=$(sort -u words.txt | grep -c .)\necho "SCORE: $count"\n[ "$count" -ge 5 ]\n',
    },
  },
};

/** `fault` is killed and restarted in the middle of round 2. `local` runs need the benchmark's own server. */
export const RUNS = [
  ...Object.keys(TASKS).flatMap((task) => ["", "--unstick", "--fresh"].map((flags) => ({ task, flags }))),
  { task: "score", flags: "--keep-best --protect check.sh" },
  { task: "test", flags: "--protect check.sh", fault: "Pi", api: "anthropic-messages" },
  { task: "test", flags: "--protect check.sh", fault: "server", api: "openai-responses", local: true },
  { task: "test", flags: "", window: 4096, local: true },
];
