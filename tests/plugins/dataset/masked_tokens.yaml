_target_: own_tasks.masked_tokens
