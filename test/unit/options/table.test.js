import { hasGuards } from "../../../features/options/table.ts";
import { table } from "../../harness/states.js";

table("--keep-best and --protect are guards, each by itself", hasGuards, [
  [{ "keep-best": true }, true],
  [{ protect: "test" }, true],
  [{ checkpoint: true }, false],
]);
