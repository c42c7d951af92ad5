// Decides for how long the model is challenged, that is, asked to clear the doubts about its pass or claim.
import type { State } from "../../index.ts";
import type { Patch } from "../rounds/state.ts";

/** So many more rounds are given to a model that changes files, but has no fewer doubts for it. */
const TRIES = 2;

export const firstChallenge = (doubts: number): State["challenge"] => ({
  last: doubts,
  fewest: doubts,
  tries: 0,
  changed: false,
});

/** The challenge once a round is judged. A round that was cut short has not had its say. */
export function judgeChallenge({ challenge, found, outcome, doubtCount }: State): Patch {
  const changed = Boolean(challenge?.changed || found.files !== 0 || outcome?.cut);
  if (!found.doubted) return { challenge: challenge && { ...challenge, changed } };
  if (!challenge) return { challenge: firstChallenge(doubtCount) };
  const fewer = doubtCount < challenge.last;
  // Only a new low renews the tries, so that doubts which come and go cannot hold the loop for ever.
  const tries = doubtCount < challenge.fewest ? 0 : challenge.tries + (fewer ? 0 : 1);
  return {
    challenge: { last: doubtCount, fewest: Math.min(doubtCount, challenge.fewest), tries, changed: false },
    endsInDoubt: !fewer && (!changed || tries > TRIES),
  };
}
