// The floor with a message as long as an instruction: it tells the cost of the text from that of the code.
import floor from "./floor.js";

export default (pi) => floor(pi, "Continue. ".repeat(45));
