// The least that keeps Pi going, with a message as long as the loop's instruction, so that both contexts grow alike.
const length = Number(process.env.INSTRUCTION_LENGTH);
const content = "Continue. ".repeat(length).slice(0, length);

export default function floor(pi) {
  pi.registerCommand("loop", { handler: async (goal) => pi.sendUserMessage(goal) });
  pi.on("agent_before_settle", (event) => ({
    entries: [...event.entries, { type: "custom_message", customType: "floor", content, display: true }],
    continue: true,
  }));
}
