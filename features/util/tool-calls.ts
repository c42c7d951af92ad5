// Tells when the model's tools are at work, and so may change files.
import { resolve } from "node:path";
import { isFile, Loop } from "../../index.ts";

const READ_ONLY = ["read", "grep", "find", "ls"];
const NAME_THEIR_FILE = ["edit", "write"];

/** A stretch is a tool call, or several that run side by side. Pi waits for each of these listeners. */
interface StretchListener {
  begin?(): void | Promise<void>;
  /** Follows `begin`, for each call. `file` is all that the call can change, where that is known. */
  call?(file?: string): void | Promise<void>;
  /** `surprised` means that another extension has redirected a call from the file that it named. */
  end?(surprised: boolean): void | Promise<void>;
}

export function aroundToolCalls({ pi, ctx }: Loop, listener: StretchListener): void {
  const open = new Map<string, string | undefined>();
  let surprised = false;
  const isPisOwn = (tool: string): boolean =>
    pi.getAllTools().find(({ name }) => name === tool)?.sourceInfo.source === "builtin";

  pi.on("tool_execution_start", async ({ toolCallId, toolName, args }) => {
    if (READ_ONLY.includes(toolName)) return;
    const path: unknown = args?.path;
    const namesFile = typeof path === "string" && NAME_THEIR_FILE.includes(toolName) && isPisOwn(toolName);
    // Where its file is not there, `edit` tries other spellings of the name.
    const isCertain = namesFile && (toolName === "write" || isFile(resolve(ctx.cwd, path)));
    open.set(toolCallId, isCertain ? path : undefined);
    if (open.size === 1) {
      surprised = false;
      await listener.begin?.();
    }
    await listener.call?.(open.get(toolCallId));
  });
  pi.on("tool_result", ({ toolCallId, input }) => {
    const named = open.get(toolCallId);
    surprised ||= named !== undefined && named !== input.path;
  });
  pi.on("tool_execution_end", async ({ toolCallId }) => {
    if (open.delete(toolCallId) && open.size === 0) await listener.end?.(surprised);
  });
  pi.on("agent_end", async () => {
    if (open.size === 0) return;
    open.clear();
    await listener.end?.(surprised);
  });
}
