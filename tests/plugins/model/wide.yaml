_target_: wide_parts.LanguageModel
width: 16
head: tied
