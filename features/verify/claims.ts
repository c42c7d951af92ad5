// Reads LOOP_DONE, and says when a claim ends the loop.
import type { Outcome, State } from "../../index.ts";
import { endsOnClaim } from "../command/options.ts";
import { AROUND_MARKER, lastMarker, MENTION, proseLines } from "../rounds/replies.ts";

export const NO =
  /^\W*(?:not\b|no(?:ne|pe)?(?:\W*$|[,.])|false\b|never\b|won['’]t|n\/a|pending|just kidding)/i;

export const UNMET =
  /(?:\bnot|n['’]t) (?:\w+ ){0,2}(?:met|done|reached|completed?|finished|achieved)\b|\bnot yet\b|\b(?:incomplete|unfinished|unmet)\b/i;

const NOTHING_WRONG = /\b(?:no|0|zero|none|nothing|without)\b(?: (?!but\b)\w+){1,3}/gi;

export const HEDGE =
  /[?❌✗]|\b(?:but|except|partial(?:ly)?|partly|almost|nearly|mostly|maybe|perhaps|probably|assuming|unless|pending|(\d+) ?(?:of|out of|\/) ?(?!\1\b)\d+)\b/i;

const DOUBT =
  /n['’]t\b|\b(?:not|cannot|no|none|nothing|never|still|yet|soon|later|will|should|would|todo|tbd|wip|progress|fail(?:s|ed|ing|ures?)?|remain\w*|left|need\w*|wait\w*|blocked|deferred|postponed|skipped|withheld|omitted|rejected|denied|started|planned|expected|un\w+ed)\b/i;

const AFFIRMED =
  /\b(?:\w{3,}ed|all|every\w*|done|complete|met|pass\w*|green|good|ok|yes|true|success\w*|works?|working|ready|built|wrote|written|made)\b/i;

/** Whether the words after LOOP_DONE leave no doubt that the work is done. */
function assertsDone(rest: string): boolean {
  if (NO.test(rest) || UNMET.test(rest)) return false;
  if (!/[\p{L}\p{N}?❌✗]/u.test(rest)) return true;
  if (/^[.!]\s/.test(rest)) return !/^\W*(?:but|except|almost|well)\b/i.test(rest);
  if (MENTION.test(rest) || HEDGE.test(rest) || /^ +(?!all\b|every)\w/i.test(rest)) return false;
  const words = rest.replace(NOTHING_WRONG, (phrase) =>
    /fail|error|remain|left|issue|problem|warning|regress|more|further/i.test(phrase) ? "ok" : phrase,
  );
  return AFFIRMED.test(words) && !DOUBT.test(words);
}

/** A marker that may or may not say "done" is unclear, and never done. */
export function claimIn(reply: string): Outcome["claim"] {
  const marker = lastMarker(reply);
  if (marker?.word === "BLOCKED") return "blocked";
  if (!marker) {
    const trailing =
      reply.includes("LOOP_DONE") && proseLines(reply).some((line) => /LOOP_DONE\W{0,4}$/.test(line));
    return trailing ? "unclear" : undefined;
  }
  const announced = /\b(?:will|would|if|when|once|not)\b[^.!]*:\s*$/i.test(
    marker.above.slice(-AROUND_MARKER),
  );
  const retracted = NO.test(marker.below.slice(0, AROUND_MARKER));
  return assertsDone(marker.rest) && !announced && !retracted ? "done" : "unclear";
}

/** A claim that would end the loop, as far as the check can tell. */
export function claimHolds({ options, outcome, found }: State): boolean {
  const checks = !options.check || (found.passed === true && found.fate !== "back");
  return endsOnClaim(options) && outcome?.claim === "done" && checks;
}

export function isChallenged({ found, challenged }: State): boolean {
  return Boolean(found.openBoxes) && !challenged;
}

export function isMet(state: State): boolean {
  const { options, found } = state;
  if (options["until-done"] && options.check) return found.passed === true;
  return claimHolds(state) && !isChallenged(state) && (!options.review || found.verdict === "PASS");
}
