"""`relume chat`: the command, its loop, typed input, answers, the room in the context and saved chats."""
