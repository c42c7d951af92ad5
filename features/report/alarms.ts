// Calls the user, once each time, when something holds the loop up that only they can mend.
import {
  BACKOFF,
  Failure,
  IDLE_ROUNDS,
  joinTruthy,
  Loop,
  LoopPart,
  oneLine,
  type State,
} from "../../index.ts";
import { givesUpOnBlock } from "../limits/blocks.ts";
import { HangDetector } from "../limits/hangs.ts";
import { PLATEAU } from "../rounds/progress.ts";
import { callUser } from "../runtime/notices.ts";
import { service } from "../util/service.ts";
import { clockTime } from "../util/text.ts";

const OPEN_DIALOG_MS = 30_000;
const LONG_OUTAGE_SECONDS = 300;
const GOES_ON = "The loop goes on; --patience N would end it.";

class Alarms extends LoopPart {
  /** When the outage began that the user was told is a usage limit. */
  private limitSince?: number;

  ring(now: number): void {
    const { state } = this.loop.store;
    this.ofDialog(now);
    this.ofPlateau(state);
    // What went wrong before a restart may be over. The next try will tell.
    if (state.restAt < this.loop.openedAt) return;
    this.ofIdling(state);
    if (state.failure && state.failure.kind !== "overflow") this.ofOutage(state.failure, state.restAt, now);
  }

  private ofDialog(now: number): void {
    const { dialog } = service(this.loop, HangDetector);
    if (!this.loop.display.isNews("dialog", dialog && now - dialog.since >= OPEN_DIALOG_MS && dialog)) return;
    const text = joinTruthy(
      ": ",
      "The loop is waiting for your answer to a dialog",
      oneLine(dialog?.title ?? ""),
    );
    callUser(this.loop, "dialog", text);
  }

  private ofPlateau({ failingFor, setbacks, refusedClaims, options, hints }: State): void {
    const ways = hints.includes("oldFailure") ? "few ways" : "way";
    const { display } = this.loop;
    if (display.isNews("failure", failingFor >= PLATEAU && !options.patience)) {
      callUser(
        this.loop,
        "plateau",
        `The check has failed in the same ${ways} for ${failingFor} rounds. ${GOES_ON}`,
      );
    }
    if (display.isNews("refusals", refusedClaims >= PLATEAU && !options.patience)) {
      callUser(
        this.loop,
        "plateau",
        `The reviewer has refused ${refusedClaims} claims in a row. The loop goes on.`,
      );
    }
    if (display.isNews("setbacks", setbacks >= PLATEAU && !options.patience)) {
      callUser(this.loop, "plateau", `${setbacks} rounds in a row were taken back. ${GOES_ON}`);
    }
  }

  private ofIdling(state: State): void {
    const { idle, needs, blockedFor } = state;
    const waits = givesUpOnBlock(state) && blockedFor > 1;
    if (this.loop.display.isNews("blocked", waits)) {
      const text = `The model is blocked: ${needs}\nThe loop asks twice more within five minutes, and then ends. A message ends the wait.`;
      callUser(this.loop, "blocked", text);
    }
    if (waits) return;
    if (!this.loop.display.isNews("idle", idle >= IDLE_ROUNDS)) return;
    const why = needs ? `The model is blocked: "${needs}".` : `${idle} rounds in a row did nothing new.`;
    callUser(
      this.loop,
      "idle",
      `${why} The loop slows down until a round does something new, or you send a message.`,
    );
  }

  private ofOutage({ since, retryAfter, text }: Failure, restAt: number, now: number): void {
    const { display } = this.loop;
    if (this.limitSince === since) return;
    const resumes = (): string =>
      `Work should resume at ${clockTime(restAt + retryAfter * 1000, now)}. ${text}`;
    if (retryAfter > LONG_OUTAGE_SECONDS) {
      this.limitSince = since;
      return callUser(this.loop, "limit", `A usage limit holds the loop. ${resumes()}`);
    }
    if (retryAfter > BACKOFF.first && display.isNews("reset", since)) display.say(resumes());
    if (now - since >= LONG_OUTAGE_SECONDS * 1000 && display.isNews("errors", since)) {
      callUser(this.loop, "errors", `Requests have failed for five minutes. ${text}`);
    }
  }
}

export function hookAlarms(loop: Loop): void {
  loop.events.on("shown", () => {
    if (loop.driver.on) service(loop, Alarms).ring(Date.now());
  });
}
