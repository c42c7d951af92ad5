import { sparkline } from "../../../features/verify/report.ts";
import { table } from "../../harness/states.js";

table("sparklines", (scores) => sparkline(scores, 4), [
  [[], ""],
  [[5, 5], "▁▁"],
  [[0, 9, 9, 1, 9, 9, 4, 9, 9, 7], "▁▂▅█"],
]);
