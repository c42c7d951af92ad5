import { assert, rounds, scenario, sideBySide, startPi, until } from "../../harness/scenario.js";

const reports = (box) => box.requests.filter(({ afterTool }) => afterTool).map(({ round }) => round);

sideBySide("options and limits", () => {
  scenario(
    "a round that ended before a crash in its check is counted, and so is its cost",
    { script: rounds() },
    async (box) => {
      let pi = await startPi(box);
      await pi.type(`/loop Work --max 2 --max-cost 9 --check 'echo >> n; [ $(wc -l < n) != 2 ] || sleep 60'`);
      await until(() => box.peek("n").length === 2);
      await pi.kill();
      pi = await startPi(box, "--continue");
      await pi.notice(/--max limit/);
      assert.deepEqual(reports(box), [1, 2]);
      assert.match(await pi.command("/loop status"), /\$0\.40\/\$9/);
    },
  );
});
