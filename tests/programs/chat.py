"""chat.py BASE_URL: asks the openai client, with its default retries, for a completion. Prints it, or the status."""

import sys

import openai

client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
try:
    completion = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hello"}])
    print(completion.choices[0].message.content)
except openai.APIStatusError as error:
    print(error.status_code)
