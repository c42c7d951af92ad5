// The least that keeps Pi going. Pi cannot continue from an assistant message, hence the one word.
export default function floor(pi, content = "Continue.") {
  pi.registerCommand("loop", { handler: async (goal) => pi.sendUserMessage(goal) });
  pi.on("agent_before_settle", (event) => ({
    entries: [...event.entries, { type: "custom_message", customType: "floor", content, display: true }],
    continue: true,
  }));
}
