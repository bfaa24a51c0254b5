# Completion for gallop. It reads the program's own --help, which comes from its option tables.
_gallop() {
  local program=${1/#\~/$HOME} word=$2 previous=$3 help value
  if [ "$COMP_CWORD" = 1 ]; then
    help=$("$program" --help | sed -nE 's/^  ([a-z]+) .*/\1/p')
    mapfile -t COMPREPLY < <(compgen -W "$help --help --version" -- "$word")
    return
  fi
  help=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null)
  value=$(awk -v name="$previous" '/^  --/ && $1 == name { print $2; exit }' <<<"$help")
  if [[ $word = -* ]]; then
    help=$(sed -nE 's/^  (--\S+).*/\1/p; s/^ {8,}also( .*)/\1/p' <<<"$help")
    mapfile -t COMPREPLY < <(compgen -W "$help --help" -- "$word")
  elif [[ $value =~ ^[a-zA-Z0-9_]+(\|[a-zA-Z0-9_]+)+$ && $value != *FILE ]]; then
    mapfile -t COMPREPLY < <(compgen -W "${value//|/ }" -- "$word")
  fi
}
# Anything else completes as a file name.
complete -o default -F _gallop gallop
