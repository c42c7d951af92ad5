// Runs the user's commands one after another, and reports those that fail.
import * as Ai from "@earendil-works/pi-ai";
import { LoopPart, Refusal } from "../../index.ts";
import { Headless } from "../runtime/headless.ts";
import { service } from "../util/service.ts";

export class CommandQueue extends LoopPart {
  private last: Promise<unknown> = Promise.resolve();
  private starts = new AbortController();

  /** A signal that the next stop aborts, and with it every `/loop` that has yet to take effect. */
  get startSignal(): AbortSignal {
    return this.starts.signal;
  }

  dropStarts(): void {
    this.starts.abort(
      new Refusal("A /loop command was still waiting when you stopped the loop, so it was dropped."),
    );
    this.starts = new AbortController();
  }

  /** Runs a command without queueing it. This is for the stops, which must wait for nothing. */
  async atOnce(command: () => Promise<void>): Promise<void> {
    const headless = service(this.loop, Headless);
    headless.commandEnded(undefined);
    await command().catch((error: unknown) => {
      headless.commandEnded(error instanceof Refusal ? 2 : 1);
      this.loop.display.say(Ai.formatThrownValue(error), "error");
    });
  }

  inTurn(command: () => Promise<void>): Promise<unknown> {
    return (this.last = this.last.then(() => this.atOnce(command)));
  }
}
