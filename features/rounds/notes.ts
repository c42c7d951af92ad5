// All notes to the model, in the order in which an instruction has them.
import { type Note, type NoteRow, PLAIN_NOTES } from "../../index.ts";
import { GIT_NOTES } from "../git/words.ts";
import { HANG_NOTES } from "../hangs.ts";
import { IDLE_NOTES } from "../pace.ts";
import { FILE_NOTES } from "../specification.ts";
import { UNSTICK_NOTES } from "../unstick/ladder.ts";
import { VERIFY_NOTES } from "../verify/instruction.ts";

export const NOTES: Record<Note, NoteRow> = {
  ...HANG_NOTES,
  ...PLAIN_NOTES,
  ...IDLE_NOTES,
  ...FILE_NOTES,
  ...VERIFY_NOTES,
  ...GIT_NOTES,
  ...UNSTICK_NOTES,
};
