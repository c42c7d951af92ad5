// The user's messages word for word, as a model is given them that cannot see the conversation.
import { clip, joinTruthy, LINE, type Log } from "../../index.ts";
import { newest } from "../util/text.ts";

/** Characters of one message, and of all. */
const ROOM = { message: 3000, messages: 8000 };

export interface Said {
  text: string;
  when?: string;
}

export function saidIn({ said, goals }: Log): Said[] {
  return said.map(({ text, round, at, answered }) => {
    const when = at < (goals.at(-1)?.at ?? 0) ? "older than this goal, which overrules it" : `round ${round}`;
    return { text, when: `${when}; ${answered ? "answered" : "not answered yet"}` };
  });
}

/** The newest messages that fit into this share of their full room. */
export function messagesText(said: Said[], share = 1): string {
  const each = Math.max(LINE, ROOM.message * share);
  const items = said.map(({ text, when }) => joinTruthy(" ", `- ${clip(text, each)}`, when && `(${when})`));
  return newest(items, Infinity, ROOM.messages * share);
}
