model: HuggingFaceTB/SmolLM2-135M-Instruct
minutes: 4.5
max_tokens: 32  # these queries are short, and the agent allows for Spider's
adapters: [langgraph]
