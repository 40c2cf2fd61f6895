import { Argument, type Command } from "commander";
import { addExamples } from "./options/common.ts";

/** Each script calls `kubetrust __complete`, and completes file names if that returns nothing. */
const SCRIPTS: Readonly<Record<string, string>> = {
  bash: `_kubetrust() {
  local line=\${COMP_LINE:0:COMP_POINT} words
  read -ra words <<<"$line"
  [[ $line == *[[:space:]] ]] && words+=("")
  mapfile -t COMPREPLY < <(kubetrust __complete "\${words[@]:1}" 2>/dev/null)
}
complete -o default -F _kubetrust kubetrust
`,
  zsh: `#compdef kubetrust
_kubetrust() {
  local -a found
  found=(\${(f)"$(kubetrust __complete "\${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then compadd -a found; else _files; fi
}
if [[ $funcstack[1] == _kubetrust ]]; then _kubetrust; else compdef _kubetrust kubetrust; fi
`,
  fish: `function __kubetrust_complete
  set -l words (commandline -opc)
  set -l current (commandline -ct)
  kubetrust __complete $words[2..-1] "$current" 2>/dev/null; or true
end
complete -c kubetrust -f -n 'count (__kubetrust_complete) >/dev/null' -a '(__kubetrust_complete)'
`,
};

export function define(command: Command): void {
  command.addArgument(new Argument("<shell>", "the shell").choices(Object.keys(SCRIPTS))).action((shell: string) => {
    process.stdout.write(SCRIPTS[shell] ?? "");
  });
  addExamples(
    command,
    "source <(kubetrust completion bash)",
    "kubetrust completion fish > ~/.config/fish/completions/kubetrust.fish",
  );
}
