// --file: a specification that the model is told to read.
import {
  type HintRow,
  isFile,
  Loop,
  type MaybeText,
  type Moment,
  type Options,
  type State,
  type Step,
  withHint,
} from "../../index.ts";
import { expandPath } from "../util/files.ts";

export const FILE_HINTS = {
  noFile: {
    says: ({ options }) => `${options.file} is missing. Restore it if you can, or else work to the goal.`,
  },
} satisfies Record<string, HintRow>;

declare module "../../index.ts" {
  interface Hints {
    file: keyof typeof FILE_HINTS;
  }
  interface Facts {
    noFile?: boolean;
  }
}

export function lacksFile({ file }: Options, cwd: string): boolean {
  return Boolean(file) && !isFile(expandPath(cwd, file ?? ""));
}

export function fileAdvice({ options: { file }, hints }: State): MaybeText {
  return file && !hints.includes("noFile") && `Read the specification in ${file} and work to it.`;
}

/** Adds or drops the hint that the file is missing, so that the coming instruction is true. */
export function fileStep({ hints }: State, { noFile = false }: Moment): Step | undefined {
  if (hints.includes("noFile") === noFile) return undefined;
  const others = hints.filter((hint) => hint !== "noFile");
  return {
    do: "update",
    name: "file",
    update: (state) => withHint({ ...state, hints: others }, noFile && "noFile"),
  };
}

export function hookFile({ store, display, driver, events }: Loop): void {
  events.on("shown", () => {
    const { options, hints } = store.state;
    const warning =
      hints.includes("noFile") && `--file ${options.file} has disappeared. The model is told so.`;
    if (driver.mode.is === "round") display.warnOnce("file", warning);
  });
}
