# Optional. A component keeps no doc comments, so its tools are described here.
descriptions:
  count-words: Count the words in a text.
  reading-minutes: How many minutes it takes to read so many words.
timeout_seconds: 5
