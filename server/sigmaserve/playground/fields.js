// The controls of the request form, by section and request field. `span` is the width, out of eight grid columns.

const withChoices = (values) => ({ choices: () => ["", ...values] });
export const SECTIONS = {
  conditioning: {
    model: { label: "Model", span: 8, choices: () => [] },
    prompt: { label: "Prompt", rows: 3 },
    negative_prompt: { label: "Negative prompt", rows: 1 },
    loras: { label: "LoRAs", span: 8 },
    class_label: { label: "Class", span: 8, choices: (card) => ["", ...card.labels.keys()] },
    guidance: { label: "Guidance", slider: [0, 15, 0.5] },
    seed: { label: "Seed", span: 6 },
    n: { label: "Images", span: 2 },
    width: { label: "Width" },
    height: { label: "Height" },
  },
  sampling: {
    sampler: { label: "Sampler", choices: (card) => ["", ...Object.keys(card.samplers)] },
    schedule: { label: "Schedule", choices: (card) => ["", ...Object.keys(card.schedules)] },
    steps: { label: "Steps", slider: [1, 100, 1] },
    eta: { label: "η, stochasticity", slider: [0, 1, 0.05] },
    rho: { label: "ρ", slider: [1, 30, 0.5] },
    variance: { label: "Variance", ...withChoices(["small", "large"]) },
    s_churn: { label: "Churn" },
    s_noise: { label: "Churn noise scale" },
    s_tmin: { label: "Churn from σ" },
    s_tmax: { label: "Churn up to σ" },
    log_mean: { label: "Mean of ln σ" },
    log_std: { label: "Std. dev. of ln σ" },
    sigma_max: { label: "σ max" },
    sigma_min: { label: "σ min" },
    shift: { label: "Shift" },
  },
  editing: { strength: { label: "Strength", slider: [0, 1, 0.05] } },
  more: {
    blend_seed: { label: "Blend toward seed", span: 6 },
    blend: { label: "Blend", span: 2 },
    sigmas: { label: "Custom sigmas", span: 8, isList: true },
    prompt_syntax: { label: "Prompt syntax", choices: (card) => ["", ...card.prompt_syntaxes] },
    clip_skip: { label: "CLIP skip" },
    guidance_rescale: { label: "Guidance rescale", slider: [0, 1, 0.05] },
    guidance_interval: { label: "Guidance interval, σ low and high", span: 8, isList: true },
    step_cache: { label: "Step cache", slider: [0, 0.5, 0.01] },
    clip: { label: "Clip", ...withChoices(["true", "false"]) },
    metadata: { label: "Metadata", ...withChoices(["settings", "all", "none"]) },
    format: { label: "Format", ...withChoices(["png", "jpeg", "webp"]) },
    file_quality: { label: "File quality" },
  },
};

export const FIELDS = Object.assign({}, ...Object.values(SECTIONS));

/** These keep their value when the model changes. Each model has its own value of the other fields. */
export const SHARED_FIELDS = [
  ...["prompt", "negative_prompt", "prompt_syntax", "seed", "n", "strength"],
  ...["blend_seed", "blend", "metadata", "format", "file_quality"],
];

/** Returns the label of a request field, without the explanation that may follow a comma. */
export const getLabel = (name) => FIELDS[name]?.label.split(",")[0] ?? name;
