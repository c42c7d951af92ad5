// The loop takes nothing away from Pi, or from a program that embeds it.
import { join } from "node:path";
import { ROOT } from "../../harness/sandbox.js";
import {
  assert,
  bash,
  fail,
  HANG,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startCommand,
  startPi,
  steps,
  until,
} from "../../harness/scenario.js";

const SDK = join(ROOT, "node_modules/@earendil-works/pi-coding-agent/dist/index.js");

function embed(box, body) {
  box.write({
    "../host.mjs": `import * as Pi from ${JSON.stringify(SDK)};
      const resourceLoader = new Pi.DefaultResourceLoader({
        cwd: process.cwd(), agentDir: Pi.getAgentDir(), additionalExtensionPaths: [${JSON.stringify(box.load[1])}] });
      await resourceLoader.reload();
      const { session } = await Pi.createAgentSession({ resourceLoader });
      process.on("SIGTERM", () => console.log("signalled"));
      process.exitCode = 7;
      // As in a host that Pi has started, in the same console of Windows.
      process.title = "pi";
      process.env.PI_CODING_AGENT = "true";
      ${body}`,
  });
  return startCommand(box, ["../host.mjs"], { command: process.execPath });
}

sideBySide("Pi and its hosts", () => {
  scenario(
    "under the SDK, the host keeps its exit code and gets no signal",
    { script: rounds() },
    async (box) => {
      const run = await embed(
        box,
        `await session.prompt("/loop Work --max 1");
      await session.prompt("/loop status");
      await session.prompt("/loop --max nonsense");
      session.dispose();
      console.log("the end");`,
      );
      assert.deepEqual([await run.exit, run.stdout, box.requests.length], [7, "the end\n", 2], run.stderr);
    },
  );

  scenario(
    "dispose() ends a waiting loop, and does not crash the host",
    { script: rounds() },
    async (box) => {
      const run = await embed(
        box,
        `await session.bindExtensions({});
      session.subscribe(({ type }) => type === "agent_settled" && setTimeout(() => session.dispose(), 500));
      await session.prompt("/loop Work --delay 5");
      await new Promise((done) => setTimeout(done, 6000));
      console.log("the end");`,
      );
      assert.deepEqual([await run.exit, run.stdout, box.requests.length], [7, "the end\n", 2], run.stderr);
    },
  );

  const router = `export default (pi) => pi.registerVirtualModel({ provider: "router", id: "auto", name: "Auto",
    route: ({ reason, previous }, ctx) => ({ thinkingLevel: "off",
      model: reason === "retry" ? ctx.modelRegistry.find("scripted", "strong") : previous?.model ?? ctx.modelRegistry.find("scripted", "worker") }) });`;
  const work = rounds();
  scenario(
    "a virtual model fails over on Pi's retry, and its cost counts",
    {
      extensions: { "router.js": router },
      script: (request) => (request.model === "worker" ? fail(503, "Overloaded") : work(request)),
    },
    async (box) => {
      const pi = await startPi(box, "--model", "router/auto");
      await pi.type("/loop Work --max-cost 0.2");
      await pi.notice(/--max-cost limit/);
      assert.deepEqual(
        box.requests.map(({ model }) => model),
        ["worker", "strong", "strong"],
      );
      assert.ok(!pi.notices.some((text) => text.includes("no price")));
    },
  );

  scenario(
    "turns alternate after an error, Esc, a crash and a message in a wait, each straight after a tool call",
    {
      script: steps(
        bash("true"),
        fail(503, "Down"),
        bash("echo 2"),
        HANG,
        bash("echo 3"),
        HANG,
        bash("echo 4"),
        fail(503, "Down"),
        say("An answer."),
      ),
    },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work");
      await box.request(4);
      await pi.esc();
      await box.request(6);
      await pi.kill();
      pi = await startPi(box, "--continue");
      await box.request(8);
      await pi.shows(/↻/);
      await pi.idle();
      await pi.type("A question");
      await until(() => box.requests.length === 10);
      assert.deepEqual(box.model.rejected, []);
    },
  );

  const billing = fail(400, "Outside apps are now billed to your extra usage, not your plan limits.");
  scenario(
    "a billing refusal in a well-filled window does not cost the history",
    {
      contextWindow: 100_000,
      script: steps({ ...bash("echo precious"), usage: { prompt_tokens: 80_000 } }, billing, billing),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      const again = await box.request(4);
      assert.deepEqual([again.isSummary, again.text.includes("precious")], [false, true]);
    },
  );
});
