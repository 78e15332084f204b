from tests.support.agents import ANSWER_TOKENS, SYSTEM_PROMPT, check_that_later_turns_compute_only_new_tokens


def test_an_agents_tenth_turn_computes_only_its_new_tokens(tmp_path):
    messages = [{"role": "system", "content": SYSTEM_PROMPT}]

    def take_turn(server, question):
        messages.append({"role": "user", "content": question})
        answer = server.chat(messages, max_tokens=ANSWER_TOKENS, temperature=0)
        messages.append(answer.choices[0].message.model_dump())
        return answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens

    check_that_later_turns_compute_only_new_tokens(tmp_path, take_turn)
