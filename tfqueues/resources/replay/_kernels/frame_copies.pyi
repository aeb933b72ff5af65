from typing import final

@final
class FrameCopyList: ...
