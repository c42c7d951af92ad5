// Tells when the model's tools are at work, and so may change files.
import { Loop } from "../index.ts";

const READ_ONLY = ["read", "grep", "find", "ls"];

type Listener = () => void | Promise<void>;

/** Calls that run side by side are one stretch. Pi waits for both listeners. */
export function aroundToolCalls({ pi }: Loop, before: Listener, after?: Listener): void {
  const open = new Set<string>();
  pi.on("tool_execution_start", async ({ toolCallId, toolName }) => {
    if (!READ_ONLY.includes(toolName) && open.add(toolCallId).size === 1) await before();
  });
  pi.on("tool_execution_end", async ({ toolCallId }) => {
    if (open.delete(toolCallId) && open.size === 0) await after?.();
  });
  pi.on("agent_end", async () => {
    if (open.size === 0) return;
    open.clear();
    await after?.();
  });
}
