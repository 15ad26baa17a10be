"""A mock of Telegram's Bot API."""

import asyncio


class BotAPI:
    """One chat. Like Telegram, it refuses text that is blank, too long or unchanged."""

    def __init__(self):
        self.updates = asyncio.Queue()
        self.messages, self.refused = [], []
        self.typing = self.floods = 0

    def say(self, text):
        self.updates.put_nowait({"update_id": 1, "message": self.message(0, text)})

    def message(self, number, text):
        return {"message_id": number, "date": 1, "chat": {"id": 7, "type": "private"}, "text": text}

    async def call(self, method, fields):
        if method == "getMe":
            return {"result": {"id": 1, "is_bot": True, "first_name": "Bot"}}
        if method == "getUpdates":
            return {"result": [await self.updates.get()]}
        if method == "sendChatAction":
            self.typing += 1
            return {"result": True}
        if self.floods:
            self.floods -= 1
            return {"error_code": 429, "description": "Flood", "parameters": {"retry_after": 1}}
        text = fields.get("text", "").strip()
        number = int(fields.get("message_id", len(self.messages)))
        unchanged = self.messages[number : number + 1] == [text]
        if unchanged or not 0 < len(text.encode("utf-16-le")) // 2 <= 4096:
            self.refused.append(text)
            return {"error_code": 400, "description": "Bad Request"}
        self.messages[number : number + 1] = [text]
        return {"result": self.message(number, text)}
