# Codex CLI with its own prompt and tools. AGL's sandbox takes the place of its own.
command: >-
  codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox
  -c analytics.enabled=false -c check_for_update_on_startup=false -c model_provider=agl
  -c "model_providers.agl={name='agl',base_url='$OPENAI_BASE_URL',env_key='OPENAI_API_KEY'}"
