// Makes a failure anywhere in a pipe fail the check.

const PIPE = /(?<!\|)\|(?!\|)/;
/** With these, a command may succeed because a pipe has failed. */
const ACTS_ON_FAILURE = /(?<![^\s;&|({'"])(?:!|if|elif|while|until|trap)\s|\|\||\$\{?\?|&&[^;\n]*[;\n]\s*\S/;

/** A command given as `sh -c "…"` would not inherit the option. */
const PIPEFAIL = ["sh", "bash"]
  .map(
    (name) =>
      `${name}() { case $1 in -c | -?c) "$0" -o pipefail "$@" ;; *) command ${name} "$@" ;; esac; }; `,
  )
  .join("")
  .concat("set -o pipefail; ");

/** The forms in which the command has to pass. Where pipefail could turn it green, it has to pass without that too. */
export function formsOf(command: string): string[] {
  if (!PIPE.test(command) || /^\s*set \+o pipefail\b/.test(command)) return [command];
  return ACTS_ON_FAILURE.test(command) ? [PIPEFAIL + command, command] : [PIPEFAIL + command];
}

export const CLOSED_PIPE =
  "A pipe was closed early, as by head or grep -q, and that fails the program which wrote to it. The loop trims the output itself.";

export function closedEarly(command: string, status: string, output: string): boolean {
  if (!PIPE.test(command) || status === "exit 0") return false;
  return status === "exit 141" || /\bEPIPE\b|Broken ?pipe/i.test(output);
}
