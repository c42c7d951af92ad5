// Tells when a model repeats itself: from one reply to the next, or within a stream.

export const REPEATS = { word: 16, phrase: 8, sentence: 6, call: 10 };
/** Sizes in characters: how much of a stream is remembered, the longest piece that can repeat, and for how long it may. */
export const STREAM = { window: 3000, unit: 32, run: 2000, dataRun: 20_000, lineStart: 300, nearCode: 100 };
const PHRASE_WORDS = 4;
const NEAR_COPY = 0.8;

/** In scripts written without spaces, each character stands for a word. */
const SPACELESS = String.raw`\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}`;
const WORD = new RegExp(String.raw`[${SPACELESS}]|[[\p{L}\p{M}\p{N}'’]--[${SPACELESS}]]+`, "gv");
const WORD_OR_STOP = new RegExp(String.raw`${WORD.source}|[.!?](?!\S)|[。！？]`, "gv");

function trigrams(text: string): Set<string> {
  const words = text.toLowerCase().replace(/\d+/g, "0").match(WORD) ?? [];
  return new Set(words.slice(2).map((word, i) => `${words[i]} ${words[i + 1]} ${word}`));
}

export function isNearCopy(reply: string, earlier: string): boolean {
  const [a, b] = [trigrams(reply), trigrams(earlier)];
  return a.size > 0 && a.intersection(b).size >= NEAR_COPY * Math.max(a.size, b.size);
}

/** Lines that may rightly repeat: indented code, tables, data, shell sessions, logs and traces. */
const NOT_PROSE =
  /^(?:\t| {4}| {0,3}(?:[|[{<$>✓✔✗]|\d+[-:/.]\d+[-:/.]|at \S+ \(|npm |(?:[Ww]arning|[Ee]rror|[Ii]nfo|[Dd]ebug|note):|(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|FATAL|PASS|FAIL)\b))|\t| \| |[;{}]\s*$/;

const CODE_MARK = /[[\]{}()=<>|_\\"]|\S,\S/;

/** The end of a stream: recent prose, the line being written, and whether that is in a fence. */
interface Stream {
  prose: string;
  line: string;
  fenced: boolean;
}

export const NEW_STREAM: Stream = { prose: "", line: "", fenced: false };

export function feedStream(stream: Stream, chunk: string): Stream {
  let { prose, line, fenced } = stream;
  for (const [i, piece] of chunk.split("\n").entries()) {
    if (i > 0) {
      const fence = /^\s*(?:```|~~~)/.test(line);
      prose = fence || fenced || NOT_PROSE.test(line) ? "" : `${prose}${line}\n`;
      prose = prose.slice(-STREAM.window);
      fenced = fenced !== fence;
      line = "";
    }
    line += piece;
    // A long line keeps its start, which says what kind of line it is.
    if (line.length > STREAM.window) {
      line = line.slice(0, STREAM.lineStart) + line.slice(STREAM.lineStart - STREAM.window);
    }
  }
  return { prose, line, fenced };
}

/** How often in a row a unit of words must stand to be degenerate. */
function repeatsNeeded(unit: string[], codeLike: boolean): number {
  const words = unit.filter((token) => /\p{L}/u.test(token)).length;
  if (words === 0) return Infinity;
  if (unit.some((token) => /^[.!?。！？]$/.test(token))) return REPEATS.sentence;
  if (codeLike) return Infinity;
  if (unit.length === 1) return REPEATS.word;
  return unit.length <= PHRASE_WORDS ? REPEATS.phrase : REPEATS.sentence;
}

export function isDegenerate({ prose, line, fenced }: Stream): boolean {
  if (fenced || NOT_PROSE.test(line)) return false;
  const text = (prose + line).slice(-STREAM.window);
  const tokens = text.match(WORD_OR_STOP) ?? [];
  // The last word may be only half there.
  if (/[a-z\d]$/i.test(text)) tokens.pop();
  const last = tokens.length - 1;
  for (let period = 1; period * REPEATS.sentence <= tokens.length; period++) {
    let run = period;
    while (run <= last && tokens[last - run] === tokens[last - run + period]) run++;
    if (run < period * REPEATS.sentence) continue;
    // The shortest unit that repeats decides: longer ones are only its multiples.
    const codeLike = CODE_MARK.test(line) || CODE_MARK.test(text.slice(-STREAM.nearCode));
    return run >= period * repeatsNeeded(tokens.slice(-period), codeLike);
  }
  return false;
}

/**
 * Follows a stream, and says when it has repeated one short unit for `most` characters, whatever the
 * unit is. Rows of a table may go on for as long as a tool's arguments.
 */
export function runDetector(most: number): (chunk: string) => boolean {
  // For each length of unit: how many characters in a row have equalled the one that far back.
  const runs = new Uint32Array(STREAM.unit + 1);
  let tail = "";
  return (chunk) => {
    const text = tail + chunk;
    for (let at = tail.length; at < text.length; at++) {
      for (let unit = 1; unit <= STREAM.unit; unit++) {
        const run = text[at] === text[at - unit] ? (runs[unit] ?? 0) + 1 : 0;
        runs[unit] = run;
        if (run + unit < most) continue;
        const piece = text.slice(at - unit, at);
        if (run >= STREAM.dataRun || !piece.includes("\n") || !/[|,;]/.test(piece)) return true;
      }
    }
    tail = text.slice(-STREAM.unit);
    return false;
  };
}
