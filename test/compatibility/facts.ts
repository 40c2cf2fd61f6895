// What users can rely on, as short sentences. A build is compatible when it lacks none of a release's.

/** The facts of `released` that `current` lacks. */
export function lost(released: string[], current: string[]): string[] {
  const kept = new Set(current);
  return [...new Set(released)].filter((fact) => !kept.has(fact));
}

/** The path and type of each field of a JSON value. */
export function jsonFacts(value: unknown, path: string): string[] {
  if (Array.isArray(value)) return [`${path}: list`, ...value.flatMap((each) => jsonFacts(each, `${path}[]`))];
  if (value === null || typeof value !== "object") return [`${path}: ${value === null ? "null" : typeof value}`];
  return Object.entries(value).flatMap(([key, each]) => jsonFacts(each, `${path}.${key}`));
}

export interface Schema {
  type?: string | string[];
  enum?: unknown[];
  required?: string[];
  properties?: Record<string, Schema>;
  items?: Schema;
  additionalProperties?: Schema | boolean;
  anyOf?: Schema[];
  oneOf?: Schema[];
}

/** Each field of a JSON or OpenAPI schema, with its types, its choices, and whether it may be left out. */
export function schemaFacts(schema: Schema, path: string): string[] {
  const { type = [], properties = {}, required = [], items, additionalProperties, anyOf = [], oneOf = [] } = schema;
  return [
    path,
    ...[type].flat().map((each) => `${path}: ${each}`),
    ...(schema.enum ?? []).map((each) => `${path} may be ${each}`),
    ...Object.entries(properties).flatMap(([key, each]) => [
      ...schemaFacts(each, `${path}.${key}`),
      ...(required.includes(key) ? [] : [`${path}.${key} is optional`]),
    ]),
    ...(items ? schemaFacts(items, `${path}[]`) : []),
    ...(typeof additionalProperties === "object" ? schemaFacts(additionalProperties, `${path}.*`) : []),
    ...[...anyOf, ...oneOf].flatMap((each) => schemaFacts(each, path)),
  ];
}

/** The type and labels of each metric in Prometheus' text format, but for those of Node itself. */
export function metricFacts(text: string): string[] {
  const types = [...text.matchAll(/^# TYPE (\w+) (\w+)$/gm)].map(([, name, type]) => `${name} is a ${type}`);
  const labels = [...text.matchAll(/^(\w+)\{(.*)\} /gm)].flatMap(([, name, pairs]) =>
    [...pairs!.matchAll(/(\w+)="(?:[^"\\]|\\.)*"/g)].map(([, label]) => `${name} has the label ${label}`),
  );
  return [...types, ...labels].filter((fact) => !/^(nodejs|process)_/.test(fact));
}
