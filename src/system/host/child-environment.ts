/** The environment for a program that kubetrust runs. Vault's token can sign as a CA, so it is left out. */
export function childEnvironment(added: NodeJS.ProcessEnv = {}): NodeJS.ProcessEnv {
  return { ...process.env, VAULT_TOKEN: undefined, BAO_TOKEN: undefined, ...added };
}
