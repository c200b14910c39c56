"""From the public Banking77 files to an exported router: python examples/banking77.py [FOLDER [MODEL]]

FOLDER holds train.csv and test.csv; without it they are fetched. The data is PolyAI's (Casanueva et al. 2020,
"Efficient Intent Detection with Dual Sentence Encoders"), under CC BY 4.0.
"""

import sys

import grpo_recipes
import pandas

UPSTREAM = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
INTENTS = (
    *("card_arrival", "exchange_rate", "age_limit", "pin_blocked", "cancel_transfer"),
    *("request_refund", "terminate_account", "card_swallowed", "edit_personal_details", "country_support"),
)

folder = sys.argv[1] if sys.argv[1:] else UPSTREAM
tables = (pandas.read_csv(f"{folder}/{split}.csv") for split in ("train", "test"))
train, test = (table[table.category.isin(INTENTS)] for table in tables)
run = grpo_recipes.train(
    "expo",
    model=sys.argv[2] if sys.argv[2:] else None,
    data=train[~train.text.isin(test.text)],
    eval_data=test,
    checker="choice",
    columns={"question": "text", "answer": "category"},
)
for row in run.predict([{"text": "The cash machine kept my card!"}, {"text": "Can my son, 15, have an account?"}]):
    print(row["question"], "→", row["answer"])
print("Exported to", run.export(run.path.with_name(f"{run.path.name}-router")))
