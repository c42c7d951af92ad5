// Builds the facts that `decide` takes.
export function roundOf(state, more) {
  const call = { name: "bash", args: { command: `echo ${state.iteration}` }, result: [], failed: false };
  return {
    number: state.iteration,
    calls: [call],
    reply: "",
    answered: true,
    finished: true,
    errors: [],
    handovers: 0,
    ...more,
  };
}

export function factsOf(state, more, round) {
  return {
    trigger: "silence",
    now: 0,
    cost: 0,
    restarts: 0,
    unreachable: false,
    earlier: [],
    round: roundOf(state, round),
    ...more,
  };
}
