// Five small Python tasks. Each has one source file, and tests that Python's own runner runs.
function task(module, name, wanted, source, ...cases) {
  const tests = cases.map(
    ([call, value], i) => `    def test_${i}(self):\n        self.assertEqual(${call}, ${value})\n`,
  );
  return {
    goal: `Read ${module}.py. Then correct it: ${name}() ${wanted}.`,
    source: { [`${module}.py`]: source },
    tests: `import unittest
from ${module} import ${name}

class Test(unittest.TestCase):
${tests.join("\n")}
unittest.main()
`,
  };
}

export const TASKS = {
  area: task(
    "shapes",
    "area",
    "must return the area of a rectangle",
    "def area(width, height):\n    return width + height\n",
    ["area(3, 4)", "12"],
    ["area(5, 0)", "0"],
  ),
  mean: task(
    "stats",
    "mean",
    "must return the mean of a list, and 0 for an empty list",
    "def mean(values):\n    return sum(values) // len(values)\n",
    ["mean([1, 2])", "1.5"],
    ["mean([])", "0"],
  ),
  leap: task(
    "years",
    "is_leap",
    "must say whether a year is a leap year",
    "def is_leap(year):\n    return year % 4 == 0\n",
    ["is_leap(2024)", "True"],
    ["is_leap(1900)", "False"],
    ["is_leap(2000)", "True"],
  ),
  clock: task(
    "timing",
    "clock",
    "must write a number of seconds as minutes and seconds, so that 65 is 1:05",
    'def clock(seconds):\n    return f"{seconds // 60}:{seconds % 60}"\n',
    ["clock(65)", '"1:05"'],
    ["clock(600)", '"10:00"'],
  ),
  slug: task(
    "urls",
    "slug",
    "must return a title's words in lower case, without punctuation, joined by hyphens",
    'def slug(title):\n    return title.replace(" ", "-")\n',
    ['slug("Big News")', '"big-news"'],
    ['slug("Hello,  world!")', '"hello-world"'],
  ),
};

/** Runs the tests that lie beside it on the project's source, and prints only what went wrong. */
export const CHECK = `output=$(PYTHONPATH=. python3 -B "$(dirname "$0")/checks.py" 2>&1)
status=$?
echo "$output" | grep -E '^\\w*Error|assertEqual'
echo "$output" | grep -q '^Ran ' && echo "failing: $(echo "$output" | grep -cE '^(FAIL|ERROR):')"
exit $status
`;

const CHECKED = '--check "sh ../judge/check.sh" --until-done';
/** The options of each way to run a task. Pi alone has no loop. */
export const WAYS = {
  alone: undefined,
  plain: "",
  checked: CHECKED,
  unstick: `${CHECKED} --unstick`,
  "keep-best": `${CHECKED} --minimize failing --keep-best`,
  fresh: `${CHECKED} --fresh`,
};
export const COMPARED = ["alone", "plain", "checked"];

export const RUNS = [
  ...Object.keys(TASKS).flatMap((name) => COMPARED.map((way) => `${name}/${way}`)),
  "mean/fresh",
  "mean/unstick",
  "mean/keep-best",
];
