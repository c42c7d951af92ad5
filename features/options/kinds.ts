// The kinds of value that options take: how each is typed, stored and echoed.
import { type TSchema, Type } from "typebox";
import { secondsIn, TIME_UNIT } from "../../index.ts";
import { quote, writeDuration } from "../util/text.ts";

export type Value = string | number | boolean;

export interface Kind<Stored extends TSchema = TSchema> {
  stored: Stored;
  placeholder: string;
  expects: string;
  /**
   * Matches the words after a number that belong to it. It also matches a unit of the wrong sort, so that this is
   * refused.
   */
  units?: RegExp;
  /** Returns undefined for a bad value. */
  read(text: string, quoted: boolean): Value | null | undefined;
  write(value: Value): string;
}

const ANY_UNIT =
  "ms|(?:millisecond|second|sec|minute|hour|hr|day|week|month)s|min|cents|dollars|euros?|eur|tokens|rounds|%|€";

const DECIMAL = /^(?:\d{1,9}(?:\.\d{1,6})?|\.\d{1,6})$/;
const Positive = Type.Number({ exclusiveMinimum: 0 });

function unitsOf(own: string, more = ""): RegExp {
  const unit = String.raw`(?:(?<=\d)[ \t\u00a0]+(?:${own}|${ANY_UNIT})(?!\S))?`;
  return new RegExp(String.raw`^\S*(?!\S)${unit}${more}`, "i");
}

function positive(text: string): number | undefined {
  return DECIMAL.test(text) && Number(text) > 0 ? Number(text) : undefined;
}

function readDuration(text: string): number | undefined {
  const parts = text.replace(/\band\b|\s/gi, "").split(/(?<=[a-z])(?=\d)/i);
  const amounts = parts.map((part) => new RegExp(`^([\\d.]+)${TIME_UNIT}$`, "i").exec(part)?.[1] ?? "");
  if (!amounts.every((amount) => DECIMAL.test(amount))) return undefined;
  return Number(secondsIn(parts.join("")).toFixed(3)) || undefined;
}

export const SWITCH: Kind<Type.TBoolean> = {
  stored: Type.Boolean(),
  placeholder: "",
  expects: "no value, or =off",
  read: (text) => (/^(?:on|true|yes)$/i.test(text) ? true : undefined),
  write: () => "",
};

export const WHOLE: Kind<Type.TNumber> = {
  stored: Positive,
  placeholder: "N",
  expects: "a whole number from 1 up",
  units: unitsOf(String.raw`iterations|times|turns|loops|(?<=^1\s)(?:round|iteration)`),
  read: (text) => positive(/^(\d+)(?:\s+(?:round|iteration|time|turn|loop)s?)?$/i.exec(text)?.[1] ?? ""),
  write: String,
};

export const MONEY: Kind<Type.TNumber> = {
  ...WHOLE,
  placeholder: "USD",
  expects: "an amount in dollars, such as 5 or 2.50",
  units: unitsOf(String.raw`cent|¢|dollar|usd|bucks|\$|pounds|gbp|£`),
  read(text) {
    const [, amount = "", cents] = /^\$?([\d.]+)\s*(?:(cents?|¢)|\$|dollars?|usd|bucks)?$/i.exec(text) ?? [];
    return positive(amount) && positive((Number(amount) / (cents ? 100 : 1)).toFixed(6));
  },
  write: String,
};

export const SPAN: Kind<Type.TNumber> = {
  ...WHOLE,
  placeholder: "D",
  expects: "a duration with a unit, such as 90s, 10m, 1h30m or 2d",
  // After the first part come hours, minutes or seconds, so "1h 3d printing" is an hour.
  units: unitsOf(
    `${TIME_UNIT}|week|month`,
    String.raw`(?:(?<=[a-z]) +(?:and +)?\d+(?: ?(?!d)${TIME_UNIT}(?!\S)|$)){0,3}`,
  ),
  read: readDuration,
  write: (value) => writeDuration(Number(value)),
};

export const TIMEOUT = {
  ...SPAN,
  read: (text: string) => readDuration(DECIMAL.test(text) ? `${text}s` : text),
};
export const PAUSE = {
  ...SPAN,
  read: (text: string) => (/^0\s*[a-z]*$/.test(text) ? null : TIMEOUT.read(text)),
};

export const WORDS: Kind<Type.TString> = {
  stored: Type.String(),
  placeholder: '"PATHSPEC …"',
  expects: 'paths, such as "test package.json"',
  read: (text) => (text.trim() ? text : undefined),
  write: (value) => (/^(?!off$|false$)\w[\w./:@-]*$/i.test(`${value}`) ? `${value}` : quote(value)),
};

export const MODEL = { ...WORDS, placeholder: "MODEL", expects: "a model, such as provider/id" };

export const PATH: Kind<Type.TString> = {
  ...WORDS,
  placeholder: "PATH",
  expects: "a path",
  // Pi's completion writes @path.
  read: (text, quoted) => (quoted ? text : text.replace(/^@/, "")) || undefined,
};

export const SCRIPT_NAME = /\.(?:(?:ba|z)?sh|bats|py|[cm]?[jt]s|rb|pl|php|lua|ps1|mk)$|Makefile$/;

export const SHELL: Kind<Type.TString> = {
  stored: Type.String(),
  placeholder: '"CMD"',
  expects: 'a command in quotes, such as "npm test"',
  read(text, quoted) {
    if (quoted) return text.trim() ? text : undefined;
    // One path needs no quotes. A bare word does, or "Add a --check flag" would run `flag`.
    if (!/^[\p{L}\p{N}_.~/+-]+$/u.test(text)) return undefined;
    return text.includes("/") ? text : SCRIPT_NAME.test(text) ? `./${text}` : undefined;
  },
  write: quote,
};

export const METRIC = {
  ...WORDS,
  placeholder: "NAME",
  expects: "the name of a figure that the check prints",
};

export const NOISE: Kind<Type.TString> = {
  ...WORDS,
  placeholder: "N|N%",
  expects: "a number or a percentage, such as 0.5 or 2%",
  units: unitsOf("percent"),
  read(text) {
    const [, amount = "", percent] = /^([\d.e-]+)\s*(%|percent)?$/i.exec(text) ?? [];
    if (!amount || !Number.isFinite(Number(amount)) || Number(amount) < 0) return undefined;
    return Number(amount) === 0 ? null : `${amount}${percent ? "%" : ""}`;
  },
  write: String,
};
