// --model and other options that name a model: finding it, and switching to it.
import * as Pi from "@earendil-works/pi-coding-agent";
import { clip, type Host, LINE, type Model, modelName, type Options, Refusal } from "../../index.ts";
import { MODEL } from "./kinds.ts";
import { OPTION_ROWS } from "./table.ts";

const THINKING = /:(off|minimal|low|medium|high|xhigh|max)$/i;
export type Level = ReturnType<Pi.ExtensionAPI["getThinkingLevel"]>;

/** An exact name wins over a part of one, and a model with credentials over one without. */
function findModel({ modelRegistry }: Pi.ExtensionContext, typed: string): Model {
  const wanted = typed.toLowerCase();
  const usable = (model: Model): boolean => modelRegistry.hasConfiguredAuth(model);
  const near = modelRegistry.getAll().filter((model) => modelName(model).toLowerCase().includes(wanted));
  const named = near.filter((model) => modelName(model).toLowerCase() === wanted && usable(model));
  const byId = near.filter((model) => model.id.toLowerCase() === wanted && usable(model));
  const exact = near.filter((model) => modelName(model).toLowerCase() === wanted);
  const matches = [named, byId, exact, near.filter(usable), near].find((list) => list.length > 0) ?? [];
  const [first] = matches;
  if (first && matches.length === 1 && usable(first)) return first;
  const list = (models: Model[]): string => clip(models.map(modelName).join(", "), LINE) || "none";
  if (matches.some(usable)) throw new Refusal(`"${typed}" matches several models: ${list(matches)}`);
  const cause = first ? `No credentials for ${list(matches)}` : `No model matches "${clip(typed, 40)}"`;
  throw new Refusal(`${cause}. Available: ${list(modelRegistry.getAvailable())}`);
}

/** As in Pi, `:high` after a name is a thinking level, unless it is part of a model's id. */
export function findModelAndLevel(ctx: Pi.ExtensionContext, typed: string): { model: Model; level?: Level } {
  const isId = ctx.modelRegistry.getAll().some((model) => modelName(model).endsWith(typed));
  const level = isId ? undefined : (THINKING.exec(typed)?.[1]?.toLowerCase() as Level | undefined);
  return { model: findModel(ctx, level ? typed.replace(THINKING, "") : typed), level };
}

export function modelsIn(
  ctx: Pi.ExtensionContext,
  options: Options,
): { name: string; model: Model; level?: Level }[] {
  return OPTION_ROWS.flatMap(([name, { kind }]) =>
    kind === MODEL && options[name] ? [{ name, ...findModelAndLevel(ctx, String(options[name])) }] : [],
  );
}

/**
 * Switches the model and restores the thinking level, which Pi resets with every switch. A model that cannot think has
 * none to keep.
 */
export async function switchModel({ pi, ctx }: Host, name: string): Promise<void> {
  const kept = ctx.model?.reasoning ? pi.getThinkingLevel() : undefined;
  const { model, level = kept } = findModelAndLevel(ctx, name);
  if (!(await pi.setModel(model))) throw new Refusal(`No credentials for ${name}.`);
  if (level) pi.setThinkingLevel(level);
}
