// Makes a failure anywhere in a pipe fail the check, and finds out when nothing else has failed it.
import { singleQuoted } from "../util/text.ts";

const PIPE = /(?<!\|)\|(?!\|)/;
/** With these, a command may succeed because a pipe has failed. */
const ACTS_ON_FAILURE = /(?<![^\s;&|({'"])(?:!|if|elif|while|until|trap)\s|\|\||\$\{?\?|&&[^;\n]*[;\n]\s*\S/;
/** A subshell does not tell its parent how the commands of its pipe have ended. */
const PIPE_IN_SUBSHELL = /(?<![$<>])\([^)]*(?<!\|)\|(?!\|)/;

/** The shell prints these control characters as it exits with the failure of a pipe whose last command succeeded. */
export const PIPE_MARK = "\x1e\x1f\x1e";

/** Descriptor 9 is the check's output, whatever the command has redirected. `pipestatus` is zsh's `PIPESTATUS`. */
const SETUP =
  String.raw`loop_exit() { case " $2 " in *" $1 0 " | *" $1 "*" 0 ") [ $1 = 0 ] || printf '\036\037\036' >&9 ;; esac; }; ` +
  `trap '{ loop_exit $? "\${PIPESTATUS[*]:-\${pipestatus[*]}}"; } 2>/dev/null' EXIT; set -o pipefail; `;

/** A command given as `sh -c "…"` would inherit none of the setup, so it is run in the loop's shell with it. */
const PIPEFAIL = ["sh", "bash"]
  .map(
    (name) =>
      `${name}() { case $1 in -c | -?c) "$loop_shell" "$1" "$loop_setup$2" "\${@:3}" ;; *) command ${name} "$@" ;; esac; }; `,
  )
  .join("")
  .concat(`loop_shell=$0 loop_setup=${singleQuoted(SETUP)}; `, SETUP);

/** Whether the loop runs this command with `pipefail`. */
export const needsPipefail = (command: string): boolean =>
  PIPE.test(command) && !/^\s*set \+o pipefail\b/.test(command);

export const withPipefail = (command: string): string =>
  needsPipefail(command) ? PIPEFAIL + command : command;

/** A pass may be due to `pipefail`, so the command has to pass without it too. */
export const mayPassByPipefail = (command: string): boolean =>
  needsPipefail(command) && ACTS_ON_FAILURE.test(command);

/** A failure may be due to `pipefail` although the shell has printed no mark. Only a run without it tells. */
export const mayHideItsPipe = (command: string): boolean =>
  needsPipefail(command) && PIPE_IN_SUBSHELL.test(command);

/** The words for the check's status, and the warning for the user. */
export const PIPE_FAILURES = {
  closed: {
    status: "as a pipe was closed early",
    warning:
      "A pipe was closed early, as by head or grep -q, and that fails the program which wrote to it. The loop trims the output itself.",
  },
  earlier: {
    status: "as an earlier command of a pipe failed",
    advice:
      'Its last command succeeded. If that failure is expected, as when grep finds nothing, say so: the user can allow it by starting the check with "set +o pipefail;".',
    warning:
      'The check fails although the last command of its pipe succeeded, because an earlier one failed. If that is expected, as when grep finds nothing, start the check with "set +o pipefail;".',
  },
};

export function closedEarly(command: string, status: string, output: string): boolean {
  if (!PIPE.test(command) || status === "exit 0") return false;
  return status === "exit 141" || /\bEPIPE\b|Broken ?pipe/i.test(output);
}
