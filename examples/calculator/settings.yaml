model: ibm-granite/granite-4.0-350m
minutes: 45
adapters: [langgraph]
